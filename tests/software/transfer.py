"""transfer.py mooncake|nixl target|initiator

The initiator writes random bytes into the target's memory, and reads others back. The two talk through the named
pipes `to-target` and `to-initiator`.
"""

import ctypes
import os
import pickle
import socket
import sys

SIZE = 32 << 20
# The data moves in many blocks, as a language model's cache does.
BLOCK = 256 << 10
OFFSETS = range(0, SIZE, BLOCK)


class Mooncake:
    def __init__(self, _role, address):
        from mooncake.engine import TransferEngine

        self.engine, self.address = TransferEngine(), address
        self.host = socket.gethostbyname(socket.gethostname())
        assert self.engine.initialize(self.host, "P2PHANDSHAKE", "rdma", "rxe0") == 0
        assert self.engine.register_memory(address, SIZE) == 0

    def name(self):
        return f"{self.host}:{self.engine.get_rpc_port()}"

    def meet(self, name, address):
        self.peer, self.remote = name, address

    def move(self, operation):
        local, remote = ([base + offset for offset in OFFSETS] for base in (self.address, self.remote))
        transfer = getattr(self.engine, f"batch_transfer_sync_{operation}")
        assert transfer(self.peer, local, remote, [BLOCK] * len(OFFSETS)) == 0


class Nixl:
    def __init__(self, role, address):
        from nixl_cu12 import nixl_agent

        self.agent, self.address = nixl_agent(role), address
        self.agent.register_memory([(address, SIZE, 0, "")], "DRAM")

    def name(self):
        return self.agent.get_agent_metadata()

    def meet(self, name, address):
        self.peer, self.remote = self.agent.add_remote_agent(name), address

    def move(self, operation):
        local, remote = (
            self.agent.get_xfer_descs([(base + offset, BLOCK, 0) for offset in OFFSETS], "DRAM")
            for base in (self.address, self.remote)
        )
        transfer = self.agent.initialize_xfer(operation.upper(), local, remote, self.peer)
        state = self.agent.transfer(transfer)
        while state == "PROC":
            state = self.agent.check_xfer_state(transfer)
        assert state == "DONE", state
        self.agent.release_xfer_handle(transfer)


def tell(role, message):
    with open(f"to-{role}", "wb") as pipe:
        pickle.dump(message, pipe)


def hear(role):
    with open(f"to-{role}", "rb") as pipe:
        return pickle.loads(pipe.read())


def main(library, role):
    memory = ctypes.create_string_buffer(os.urandom(SIZE), SIZE)
    engine = {"mooncake": Mooncake, "nixl": Nixl}[library](role, ctypes.addressof(memory))
    if role == "target":
        tell("initiator", (engine.name(), engine.address))
        assert hear(role) == memory.raw, "the write brought other bytes"
        memory.raw = os.urandom(SIZE)
        tell("initiator", memory.raw)
        hear(role)
    else:
        engine.meet(*hear(role))
        engine.move("write")
        tell("target", memory.raw)
        expected = hear(role)
        engine.move("read")
        assert memory.raw == expected, "the read brought other bytes"
        tell("target", "done")


main(*sys.argv[1:])
if sys.argv[1] == "nixl":
    # The libnl in its wheel crashes in a destructor, with or without urxe.
    os._exit(0)
