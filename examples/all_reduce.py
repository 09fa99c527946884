"""Sums a tensor across a gang of processes with torch.distributed, on the CPU.

Run it with a Python that has torch, on a cluster of two nodes (`slotyard up --taskmanagers 2`):

    slotyard run --nodes 2 -- python examples/all_reduce.py
    slotyard run --nodes 2 -- torchrun --nproc-per-node 2 examples/all_reduce.py

Neither needs an address, a port or a rank: Slotyard sets the variables that torch reads.
"""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()

total = torch.tensor([rank + 1])
dist.all_reduce(total)

assert total.item() == size * (size + 1) // 2
print(f"rank {rank} of {size} on {os.environ['SLOTYARD_NODE']}: the sum is {total.item()}")
dist.destroy_process_group()
