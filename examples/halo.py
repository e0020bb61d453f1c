"""Heat spreading on a plate, of which each rank holds some rows.

In each step a rank needs the nearest row of either neighbour, its halo. It updates its inner rows
while those are on their way.

pycollective run -n 4 examples/halo.py
"""

import numpy as np

import pycollective as pc

ROWS, COLUMNS, STEPS = 120, 128, 200


def heated():
    return np.random.default_rng(0).random((ROWS, COLUMNS))


def smoothed(u):
    """One step for all but the edges of u."""
    return (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


comm = pc.init()
u = np.pad(heated()[comm.shard(ROWS)], 1)  # rows 0 and -1 are the halo, or the plate's cold edge
new = np.zeros_like(u)
sides = [(comm.rank - 1, 0, 1), (comm.rank + 1, -1, -2)]  # a neighbour, its row here, ours for it
sides = [side for side in sides if 0 <= side[0] < comm.size]

for _ in range(STEPS):
    requests = [comm.irecv(neighbour, out=u[halo]) for neighbour, halo, _ in sides]
    requests += [comm.isend(u[edge], neighbour) for neighbour, _, edge in sides]
    new[2:-2, 1:-1] = smoothed(u[1:-1])
    for request in requests:
        request.result()
    new[1, 1:-1], new[-2, 1:-1] = smoothed(u[:3]), smoothed(u[-3:])
    u, new = new, u

parts = comm.gather(u[1:-1, 1:-1])

if comm.rank == 0:
    serial = heated()
    for _ in range(STEPS):
        serial = smoothed(np.pad(serial, 1))
    assert np.array_equal(np.concatenate(parts), serial)
    print(f"after {STEPS} steps on {comm.size} ranks the plate is at {serial.mean():.4f}")
