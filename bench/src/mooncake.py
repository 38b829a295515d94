#!/usr/bin/env python3
"""One end of the rows mooncake-write and mooncake-read: Mooncake's transfer engine, with the data checked.

The arguments are target|initiator, rdma|tcp, DEVICE, OWN_ADDRESS, TARGET_ADDRESS, PORT, write|read, BYTES and SECONDS.
The initiator prints its sample as JSON.
"""

import importlib.util
import json
import random
import socket
import sys
import time

role, protocol, device, own_address, target_address, port, operation = sys.argv[1:8]
size, seconds = map(int, sys.argv[8:])
data = random.Random(0).randbytes(size)
is_source = (role == "initiator") == (operation == "write")

if importlib.util.find_spec("mooncake") is None:
    sys.exit("Mooncake is missing: pip install --no-deps mooncake-transfer-engine-non-cuda")
engine = importlib.import_module("mooncake.engine").TransferEngine()
if engine.initialize(own_address, "P2PHANDSHAKE", protocol, device) != 0:
    sys.exit(f"the engine does not start on {protocol}")
buffer = engine.allocate_managed_buffer(size)
engine.write_bytes_to_buffer(buffer, data if is_source else bytes(size), size)


def check_data() -> None:
    """On TCP a write completes when its last byte is sent, which may be some time before it arrives."""
    deadline = time.monotonic() + 10
    while engine.read_bytes_from_buffer(buffer, size) != data:
        if time.monotonic() > deadline:
            sys.exit(f"the data that arrived on {protocol} is not the data sent")
        time.sleep(0.05)


def udp_datagrams() -> int:
    with open("/proc/net/snmp", encoding="ascii") as counters:
        fields = [line for line in counters if line.startswith("Udp:")][1].split()
    return int(fields[1]) + int(fields[4])


def target() -> None:
    """Says where its buffer is, and serves until the initiator hangs up."""
    with socket.create_server((own_address, int(port))) as listener, listener.accept()[0] as line:
        line.sendall(f"{own_address}:{engine.get_rpc_port()} {buffer}\n".encode())
        line.recv(1)
    check_data()


def initiator() -> None:
    with socket.create_connection((target_address, int(port))) as line, line.makefile() as answers:
        peer, remote = answers.readline().split()

        def transfer() -> None:
            if getattr(engine, f"transfer_sync_{operation}")(peer, buffer, int(remote), size) != 0:
                sys.exit(f"a {operation} failed on {protocol}")

        # An untimed first transfer connects, touches the pages and opens the congestion window.
        before = udp_datagrams()
        transfer()
        # The engine silently falls back to TCP, so check that UDP carried the data. A GSO batch of
        # up to 64 KiB counts as one datagram.
        if protocol == "rdma" and udp_datagrams() - before <= size >> 17:
            sys.exit("the engine did not use the device")
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            transfer()
            count += 1
        check_data()
    print(json.dumps({"messages_per_s": count / elapsed}))


if role == "target":
    target()
else:
    initiator()
