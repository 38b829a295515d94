"""torch_rpc.py 0|1

Each of two workers has the other compute on its tensors, and checks the results against its own.
"""

import sys

import torch
from torch.distributed import rpc

rank = int(sys.argv[1])
peer = f"worker{1 - rank}"
# The basic channel sends tensors through the transport. The others would use shared memory or TCP.
options = rpc.TensorPipeRpcBackendOptions(_transports=["ibv"], _channels=["basic"])
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
torch.manual_seed(rank)

for length in (1, 9001, 1 << 20):
    a, b = torch.randint(1 << 60, (2, length))
    assert torch.equal(rpc.rpc_sync(peer, torch.add, (a.clone(), b.clone())), a + b)

tensors = [torch.rand(20_000) for _ in range(50)]
futures = [rpc.rpc_async(peer, torch.neg, (tensor,)) for tensor in tensors]
assert all(torch.equal(future.wait(), -tensor) for future, tensor in zip(futures, tensors))

kept_there = rpc.remote(peer, torch.flip, (tensors[0], [0]))
assert torch.equal(kept_there.to_here(), tensors[0].flip(0))

rpc.shutdown()
print(f"worker {rank} verified")
