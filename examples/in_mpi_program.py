"""An ordinary mpi4py program that hands its reductions to pycollective.

The ranks smooth a ring of numbers, exchanging their boundary values by MPI. A reduction by
pycollective tells them when the ring is flat.

    mpirun -np 4 python examples/in_mpi_program.py
"""

import numpy as np
from mpi4py import MPI

import pycollective as pc

world = MPI.COMM_WORLD
comm = pc.from_mpi(world)

ring = np.random.default_rng(0).random(8 * world.size)
u = ring[comm.shard(len(ring))]
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size

steps, spread = 0, 1.0
while spread > 1e-3:
    before = world.sendrecv(u[-1], dest=right, source=left)
    after = world.sendrecv(u[0], dest=left, source=right)
    u = np.convolve([before, *u, after], [0.25, 0.5, 0.25], "valid")
    spread = comm.allreduce(np.array([u.max(), -u.min()]), op="max").sum()
    steps += 1

for _ in range(steps):
    ring = 0.25 * np.roll(ring, 1) + 0.5 * ring + 0.25 * np.roll(ring, -1)
assert np.allclose(np.concatenate(comm.allgather(u)), ring)
if world.rank == 0:
    print(f"flat to {spread:.1e} after {steps} steps, at a mean of {ring.mean():.4f}")
