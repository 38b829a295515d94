"""Collectives and one-sided operations on eight ranks of two hosts. Every rank checks what it gets."""

import random
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
# Each rank's partner is on the other host.
partner = (rank + size // 2) % size


def noise(length, *seed):
    return random.Random(str(seed)).randbytes(length)


def collectives(length):
    data = bytearray(noise(length, "bcast") if rank == 1 else length)
    world.Bcast(data, root=1)
    assert data == noise(length, "bcast")

    received = bytearray(length * size)
    world.Alltoall(b"".join(noise(length, rank, to) for to in range(size)), received)
    assert received == b"".join(noise(length, sender, rank) for sender in range(size))

    world.Allgather(noise(length, rank), received)
    assert received == b"".join(noise(length, sender) for sender in range(size))

    count = max(length // 8, 1)
    numbers = array("q", range(rank, rank + count))
    world.Allreduce(MPI.IN_PLACE, numbers, MPI.SUM)
    assert numbers == array("q", (size * index + sum(range(size)) for index in range(count)))


def puts_and_gets(length):
    window = MPI.Win.Allocate(length, comm=world)
    # The source of a put must live until the next fence.
    source = noise(length, "put", rank)
    window.Fence()
    window.Put(source, partner)
    window.Fence()
    assert bytes(window.tomemory()) == noise(length, "put", partner)
    window.Fence(MPI.MODE_NOSUCCEED)

    fetched = bytearray(length)
    window.Lock(partner, MPI.LOCK_SHARED)
    window.Get(fetched, partner)
    window.Unlock(partner)
    assert fetched == noise(length, "put", rank)
    window.Free()


def atomics(rounds):
    """All ranks draw tickets from one counter, and no two may get the same."""
    counter, one, ticket, tickets = array("q", [0]), array("q", [1]), array("q", [0]), []
    window = MPI.Win.Create(counter, comm=world)
    window.Lock_all()
    for _ in range(rounds):
        window.Fetch_and_op(one, ticket, 0)
        window.Flush(0)
        tickets.append(ticket[0])
    window.Unlock_all()
    assert sorted(world.allreduce(tickets)) == list(range(rounds * size))
    window.Free()


hosts = world.allgather(MPI.Get_processor_name())
assert size == 8 and hosts[rank] != hosts[partner], hosts
for length in (1, 9001, 300_000):
    collectives(length)
puts_and_gets(1 << 20)
atomics(5)
print(f"rank {rank} verified\n", end="", flush=True)
