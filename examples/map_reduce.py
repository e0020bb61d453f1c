"""Map, shuffle and reduce: the median time that each page of a web server's log took to serve.

A median cannot be combined from parts, so all of a key's values must meet on one rank. Where they
can be combined, as in word_count.py, one reduction of a dict does it all. It needs pandas, to
check its result.

pycollective run -n 4 examples/map_reduce.py
"""

import statistics
from collections import defaultdict

import pandas as pd

import pycollective as pc

LINES = 200_000


def read(lines):
    """Simulates reading some lines of the log."""
    return (f"GET /page/{n * n % 1009} {n * 7919 % 997 + n % 13}ms" for n in range(LINES)[lines])


def mapper(line):
    _, page, time = line.split()
    yield page, int(time.removesuffix("ms"))


comm = pc.init()

outgoing = [defaultdict(list) for _ in range(comm.size)]
for line in read(comm.shard(LINES)):
    for key, value in mapper(line):
        outgoing[comm.owner(key)][key].append(value)

groups = defaultdict(list)
for incoming in comm.alltoall([dict(part) for part in outgoing]):
    for key, values in incoming.items():
        groups[key] += values

own = {key: statistics.median(values) for key, values in groups.items()}
medians = comm.reduce(own, "first")  # no two ranks have the same key

if comm.rank == 0:
    log = pd.DataFrame([pair for line in read(slice(None)) for pair in mapper(line)])
    assert medians == log.groupby(0)[1].median().to_dict()
    slowest = max(sorted(medians), key=medians.get)
    print(f"of {len(medians)} pages, {slowest} is the slowest, at {medians[slowest]} ms")
