"""Conjugate gradients in mpi4py, made faster by changing one line. Each rank holds some rows.

mpirun -np 4 python examples/accelerate.py
"""

import numpy as np
from mpi4py import MPI

import pycollective.mpi

comm = pycollective.mpi.accelerate(MPI.COMM_WORLD)  # was: comm = MPI.COMM_WORLD

n = 200
rng = np.random.default_rng(0)
factor, b = rng.normal(size=(n, n)), rng.normal(size=n)
A = factor @ factor.T + n * np.eye(n)
shares = np.array_split(np.arange(n), comm.size)
rows, counts = shares[comm.rank], [len(share) for share in shares]
own_A = A[rows]


def dot(u, v):
    total = np.array([u @ v])
    comm.Allreduce(MPI.IN_PLACE, total)
    return total[0]


x, r, p, whole_p = np.zeros(len(rows)), b[rows], b[rows], np.empty(n)
steps, residual = 0, dot(r, r)
while residual > 1e-24:
    comm.Allgatherv(p, [whole_p, counts])
    q = own_A @ whole_p
    step = residual / dot(p, q)
    x, r = x + step * p, r - step * q
    previous, residual = residual, dot(r, r)
    p = r + residual / previous * p
    steps += 1

parts = comm.gather(x)
if comm.rank == 0:
    assert np.allclose(np.concatenate(parts), np.linalg.solve(A, b))
    print(f"solved in {steps} steps; {comm.accelerated_calls} calls were accelerated")
