"""A 2-d FFT of a matrix whose rows are shared among the ranks.

Each rank transforms its rows. Then one alltoall transposes the matrix, so that each rank has whole
columns, and transforms those. The ranks need not divide either side evenly.

pycollective run -n 4 examples/transpose.py
"""

import numpy as np

import pycollective as pc

M, N = 600, 500

comm = pc.init()


def read(rows):
    """Simulates reading some rows of the matrix."""
    return np.sin(np.outer(np.r_[rows] + 1, np.arange(N)))


def transpose(rows):
    """Takes this rank's rows of a matrix, and returns its rows of the transpose."""
    blocks = np.array_split(rows, comm.size, axis=1)  # the columns for each rank
    flat = np.concatenate([block.ravel() for block in blocks])
    columns = comm.alltoall(flat, counts=[block.size for block in blocks])
    return columns.reshape(-1, blocks[comm.rank].shape[1]).T


spectrum = np.fft.fft(transpose(np.fft.fft(read(comm.shard(M)))))

assert np.allclose(spectrum, np.fft.fft2(read(slice(M))).T[comm.shard(N)])
if comm.rank == 0:
    print(f"transformed a {M} × {N} matrix on {comm.size} ranks")
