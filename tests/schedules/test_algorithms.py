"""Every schedule is proved by the checker, and the checker is shown to catch wrong ones."""

import random

import pytest

import pycollective as pc
from pycollective._core.codes import ROOTED, Action
from pycollective._schedules.algorithms import ring, two_level
from pycollective._schedules.checker import ScheduleError, check
from pycollective._schedules.schedule import Schedule, receive, reduce_from, send
from pycollective._schedules.selection import TABLE, Selector, candidates

ALL = [(name, collective) for name, row in TABLE.items() for collective in row]


def prove(name, collective, size, root):
    algorithm = TABLE[name][collective]
    proof = check(collective, [algorithm.schedule(rank, size, root) for rank in range(size)], root)
    assert proof.cost == algorithm.cost(size)
    assert proof.ordered >= algorithm.ordered and proof.whole >= algorithm.whole
    return proof


@pytest.mark.parametrize(("name", "collective"), ALL)
def test_every_size_to_64(name, collective):
    declared, proofs = TABLE[name][collective], []
    for size in range(1, 65):
        roots = range(size) if size <= 9 else [size * 7 // 11]
        proofs += [
            prove(name, collective, size, root) for root in (roots if collective in ROOTED else [0])
        ]
    assert all(proof.ordered for proof in proofs) == declared.ordered
    assert all(proof.whole for proof in proofs) == declared.whole


@pytest.mark.parametrize(("name", "collective"), ALL)
@pytest.mark.heavy
def test_large_sizes(name, collective):
    linear = name in ("binomial", "recursive_doubling") and collective in (
        "allreduce",
        "reduce",
        "broadcast",
        "scan",
    )
    for size in (
        (257, 1000, 1024)
        if linear
        else (1024,)
        if name == "recursive_halving" and collective == "allreduce"
        else (129,)
    ):
        prove(name, collective, size, 100 if collective in ROOTED else 0)


def test_alltoall():
    for size in range(1, 20):
        own = [Selector(rank, size, "tcp").schedule("alltoall", None, 0, 8) for rank in range(size)]
        assert check("alltoall", own).cost.alpha == size - 1
    with pytest.raises(ScheduleError, match="wrong contributions"):
        check("alltoall", [Schedule(4, [])] * 2)


@pytest.mark.parametrize("collective", two_level.COLLECTIVES)
def test_two_levels(collective):
    rng = random.Random(0)
    for trial in range(40):
        size = rng.randint(3, 14)
        labels = [rng.randrange(4) for _ in range(size)]
        labels = sorted(labels) if trial % 2 else labels
        teams = [[r for r in range(size) if labels[r] == label] for label in dict.fromkeys(labels)]
        root = rng.randrange(size) if collective in ROOTED else 0
        for between in candidates(collective, in_order=False).values():
            schedules = [
                two_level.schedule(collective, between, teams, r, root) for r in range(size)
            ]
            assert check(collective, schedules, root).ordered >= (between.ordered and trial % 2)
            talkers = {
                rank
                for rank, schedule in enumerate(schedules)
                for steps in schedule.rounds
                if any(labels[step.peer] != labels[rank] for step in steps)
            }
            assert len(talkers) <= len(teams)
        chosen = [
            Selector(r, size, "tcp", teams).schedule(collective, None, root, 0, True)
            for r in range(size)
        ]
        assert check(collective, chosen, root)[1:] == (True, True)


WRONG = {
    "deadlock": [[[send(1)], [reduce_from(1, 0)]], [[send(0)], [reduce_from(0, 1)]]],
    "counted twice": [[[send(1), reduce_from(1, 0)]] * 2, [[send(0), reduce_from(0, 1)]] * 2],
    "wrong contributions": [[[send(1)]], [[reduce_from(0, 1)]]],
    "different orders": [[[send(1), reduce_from(1, 0)]], [[send(0), reduce_from(0, -1)]]],
    "uses in the same round": [[[send(1), receive(1)]], [[send(0), receive(0)]]],
}


@pytest.mark.parametrize("fault", WRONG)
def test_the_checker_catches(fault):
    with pytest.raises(ScheduleError, match=fault):
        check("allreduce", [Schedule(1, rounds) for rounds in WRONG[fault]])


def test_the_checker_catches_any_dropped_reduction():
    for index in range(3):
        schedules = [ring.allreduce(rank, 4, 0) for rank in range(4)]
        steps = schedules[2].rounds[index]
        steps[1] = steps[1]._replace(action=Action.RECEIVE)
        with pytest.raises(ScheduleError):
            check("allreduce", schedules)


def test_selection_goes_by_size():
    def rounds(collective, size):
        return len(Selector(0, 8, "tcp").schedule(collective, None, 0, size).rounds)

    assert (rounds("allreduce", 8), rounds("allreduce", 1 << 26)) == (3, 6)
    assert rounds("broadcast", 8) == 3 and rounds("broadcast", 1 << 26) > 8


def test_public_names():
    assert {"ring", "recursive_halving", "recursive_doubling", "native"} < set(
        pc.algorithms("allreduce")
    )
    assert pc.algorithms("broadcast") == ("binomial", "chain", "native")
    with pytest.raises(ValueError, match="'allreduce'"):
        pc.algorithms("all_reduce")
