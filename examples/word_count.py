"""Counts the words of a text file, each rank reading its own part, and prints the commonest.

pycollective run -n 4 examples/word_count.py [FILE]
"""

import os
import sys
from collections import Counter

import pycollective as pc

path = sys.argv[1] if len(sys.argv) > 1 else os.__file__  # any text will do
comm = pc.init()

own, counts = comm.shard(os.path.getsize(path)), Counter()
with open(path, "rb") as file:
    if own.start:  # a line belongs to the rank that has its first byte
        file.seek(own.start - 1)
        file.readline()
    while file.tell() < own.stop:
        counts.update(file.readline().lower().split())

total = comm.reduce(counts)

if comm.rank == 0:
    for word, count in total.most_common(10):
        print(f"{count:8} {word.decode(errors='replace')}")
    with open(path, "rb") as file:
        assert total == Counter(file.read().lower().split())
