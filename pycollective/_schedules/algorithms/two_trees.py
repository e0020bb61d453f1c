"""Two binary trees: half of the blocks go down each, in a pipeline. A rank that has children in one
tree is a leaf of the other, so each rank sends as much as it receives, and the pipeline fills in
log₂ p steps where a chain takes p.

    broadcast   (k + 2d - 2) · (α + nβ/k), for trees of depth d = ⌈log₂ p⌉, with k = 16d blocks
    reduce      (k + 2d - 2) · (α + nβ/k + nγ/k)

So a long value takes at most 9/8 of the wire's time, on any number of ranks. One pass of the
executor follows another without a gap, so that k grows with n in effect.

Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth broadcast, reduction and scan",
2009.
"""

import functools
from fractions import Fraction

from pycollective._schedules.schedule import (
    Algorithm,
    Cost,
    Rounds,
    Schedule,
    depth,
    reduce_from,
    reverse,
    send,
)

BLOCKS_A_LEVEL = 16


def _parent(node: int, count: int) -> int:
    """In a tree of the nodes 1 to `count`, numbered in order, so that odd ones are leaves. The top
    node's parent is 0."""
    step = node & -node
    return node - step if node & 2 * step or node + step > count else node + step


def _children(node: int, count: int) -> list[int]:
    near = (node + sign * (1 << level) for level in range(count.bit_length()) for sign in (-1, 1))
    return [child for child in near if 0 < child <= count and _parent(child, count) == node]


def _level(node: int, count: int) -> int:
    return 1 + _level(_parent(node, count), count) if node else 0


def _turn(node: int, count: int, way: int) -> int:
    """Renumbers the nodes for the second tree, or with a `way` of -1 back, so that even ones
    become odd."""
    return node and ((node - 1 + way) % count + 1 if count % 2 else count + 1 - node)


def reduce(rank: int, size: int, root: int) -> Schedule:
    count, levels = size - 1, depth(size)
    pairs = BLOCKS_A_LEVEL // 2 * levels
    if size <= 2:  # the two trees are one
        step = reduce_from(1 - rank, rank) if rank == root else send(root)
        return Schedule(2 * pairs or 1, [[step._replace(blocks=(b,))] for b in range(2 * pairs)])
    rounds: Rounds = [[] for _ in range(pairs + levels - 1)]
    for tree in range(2):
        node = (rank - root) % size
        node = _turn(node, count, 1) if tree else node
        peers = [_parent(node, count), *_children(node, count)]
        parent, *children = [((_turn(p, count, -1) if tree else p) + root) % size for p in peers]
        start = levels - _level(node, count)
        for pair in range(pairs):
            block = [2 * pair + tree]
            for child in children:
                rounds[start + pair - 1].append(reduce_from(child, rank, block))
            if node:
                rounds[start + pair].append(send(parent, block))
    return Schedule(2 * pairs, rounds)


def broadcast(rank: int, size: int, root: int) -> Schedule:
    upwards = reduce(rank, size, root)
    return Schedule(upwards.blocks, reverse(upwards.rounds))


def _blocks(size: int) -> int:
    return max(BLOCKS_A_LEVEL * depth(size), 1)


def _cost(p: int, reducing: bool) -> Cost:
    blocks = BLOCKS_A_LEVEL * depth(p)
    messages = blocks + 2 * max(depth(p) - 1, 0) - (p == 3)  # whose trees start with one leaf
    data = Fraction(messages, max(blocks, 1))
    return Cost(messages, data, data if reducing else 0)


_trees = functools.partial(Algorithm, fixed_peers=True, pipelined=_blocks, converging=True)

COLLECTIVES = {
    "broadcast": _trees(broadcast, lambda p: _cost(p, reducing=False), ordered=True),
    "reduce": _trees(reduce, lambda p: _cost(p, reducing=True)),
}
