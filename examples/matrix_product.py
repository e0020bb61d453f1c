"""C = A @ B on a grid of ranks, each of which holds one block of every matrix.

This is SUMMA (van de Geijn and Watts, 1997): panels of A are broadcast along the grid's rows, and
panels of B down its columns. Any number of ranks will do; a square number sends the least.

pycollective run -n 4 examples/matrix_product.py
"""

import itertools
import math

import numpy as np

import pycollective as pc

M, K, N = 700, 1000, 900


def read(matrix, rows, columns):
    """Simulates reading one block of matrix 1 or 2."""
    return np.sin(matrix + np.outer(np.r_[rows] + 1, np.r_[columns] + 1))


comm = pc.init()
width = max(d for d in range(1, math.isqrt(comm.size) + 1) if comm.size % d == 0)
across = comm.split(comm.rank // width)  # the ranks in this row of the grid
down = comm.split(comm.rank % width)  # and those in this column

A = read(1, down.shard(M), across.shard(K))
B = read(2, down.shard(K), across.shard(N))
C = np.zeros((len(A), B.shape[1]))

# A's columns and B's rows are cut at different places, so a panel ends wherever either is.
a_starts, b_starts = (line.allgather(line.shard(K).start) for line in (across, down))


def panel(line, starts, block, start, stop):
    root = np.searchsorted(starts, start, "right") - 1
    own = block[start - starts[root] : stop - starts[root]] if line.rank == root else None
    return line.broadcast(own, root=root)


for ends in itertools.pairwise(sorted({*a_starts, *b_starts, K})):
    C += panel(across, a_starts, A.T, *ends).T @ panel(down, b_starts, B, *ends)

blocks = comm.gather(C)

if comm.rank == 0:
    product = np.block([blocks[at : at + width] for at in range(0, comm.size, width)])
    assert np.allclose(product, read(1, slice(M), slice(K)) @ read(2, slice(K), slice(N)))
    print(f"a {M} × {N} product on a {down.size} × {across.size} grid")
