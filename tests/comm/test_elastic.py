"""elastic, with no launcher: ranks are killed, stopped and started again at every point."""

import contextlib
import ctypes
import functools
import itertools
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

import pycollective as pc
from pycollective._bootstrap import newcomer, port
from pycollective._bootstrap.links import Link
from pycollective._bootstrap.newcomer import Newcomer
from pycollective._collectives.context import Context
from pycollective._comm import founding, growth, lifecycle, recovery
from pycollective._comm.group import Group
from pycollective._comm.state import Commits
from tests.comm.crowd import LOST, Crowd, die, stop, until
from tests.processes import free_address, run, script

ROWS = np.arange(1, 13)


def count(folder, initial=0, **settings):
    """Adds step × ROWS.sum() at each step, until the file `end` exists. It leaves a file for each
    size that it has run at."""

    def work(comm, state):
        (folder / f"{comm.size} {os.getpid()}").touch()
        while not comm.allreduce((folder / "end").exists(), "or"):
            state.step += 1
            state.total += comm.allreduce(state.step * ROWS[comm.shard(len(ROWS))].sum())
            state.commit()
            time.sleep(0.002)
        assert state.total[0] == ROWS.sum() * state.step * (state.step + 1) // 2
        return state.step, state.origin, comm.size

    return pc.elastic(work, {"step": 0, "total": np.zeros(1, int), "origin": initial}, **settings)


def hasty(function, *arguments, **keywords):
    """Spares a rank 0 that is known to be the first its wait for survivors."""

    def call():
        founding.LISTEN_SECONDS = 0
        return function(*arguments, **keywords)

    return call


def runs_at(folder, size, *processes):
    return all((folder / f"{size} {one.process.pid}").exists() for one in processes)


def finish(folder, processes):
    (folder / "end").touch()
    return [one.outcome() for one in processes]


def at_step(number, fault, folder, methods):
    """Makes `fault` happen before or after one of the calls of these methods."""
    steps = itertools.count()

    def step():
        if next(steps) == number:
            (folder / "fault").touch()
            fault()

    def wrap(method):
        def call(*arguments, **keywords):
            step()
            result = method(*arguments, **keywords)
            step()
            return result

        return call

    for owner, name in methods:
        setattr(owner, name, wrap(getattr(owner, name)))


ADMISSION = [
    (Link, "send"),
    (growth, "_allgather"),
    (Group, "connect"),
    (Context, "run"),
    (recovery, "_send"),
    (lifecycle, "close"),
    (Commits, "share"),
]
STEPS = {"sponsor": 44, "member": 30, "newcomer": 20}


def admit_with_a_fault(folder, victim, number, fault):
    """Three members admit a newcomer. Returns whether the fault came before that was over."""

    def rank(role):
        if role == victim == "newcomer":
            at_step(number, fault, folder, ADMISSION)
        elif role == victim:
            original = growth._Sponsor.assemble

            def armed(sponsor):
                growth._Sponsor.assemble = original
                at_step(number, fault, folder, ADMISSION)
                return original(sponsor)

            growth._Sponsor.assemble = armed
        return count(folder, role, silence_timeout=1 if fault is stop else 30)

    with Crowd(3) as crowd:
        roles = ["sponsor", "member", "bystander"]
        ranks = {role: crowd.start(hasty(rank, role), i) for i, role in enumerate(roles)}
        until(lambda: runs_at(folder, 3, *ranks.values()))
        for path in folder.iterdir():
            path.unlink()
        ranks["newcomer"] = crowd.start(functools.partial(rank, "newcomer"))
        until(lambda: (folder / "fault").exists() or runs_at(folder, 4, *ranks.values()))
        if not (folder / "fault").exists():
            return False
        lost = ranks.pop(victim)
        if victim == "sponsor" and fault is stop:  # it holds the job's address until it wakes
            until(lambda: any(runs_at(folder, size, ranks["bystander"]) for size in (2, 3)))
            lost.signal(signal.SIGCONT)
        ranks["another"] = crowd.start(functools.partial(rank, "another"))
        until(lambda: runs_at(folder, 4, *ranks.values()))
        outcomes = finish(folder, ranks.values())
        assert outcomes == [(outcomes[0][0], "sponsor", 4)] * 4
        lost.signal(signal.SIGCONT)
        assert (outcome := lost.outcome()) == LOST or isinstance(outcome, pc.PeerError), outcome
    return True


def cases(every, quick=()):
    """`ELASTIC_EVERY_STEP=1` tries all the steps, which takes some minutes."""
    return [
        pytest.param(victim, number, marks=() if number in quick else pytest.mark.heavy)
        for victim, steps in STEPS.items()
        for number in (range(steps) if "ELASTIC_EVERY_STEP" in os.environ else every)
        if number < steps
    ]


@pytest.mark.parametrize(("victim", "number"), cases(range(1, 44, 4), quick=(5, 17, 33)))
def test_a_rank_dies_during_an_admission(tmp_path, victim, number):
    assert admit_with_a_fault(tmp_path, victim, number, die)


@pytest.mark.heavy
@pytest.mark.parametrize(("victim", "number"), cases([16, 32]))
def test_a_rank_that_is_stopped_during_an_admission_never_goes_on(tmp_path, victim, number):
    assert admit_with_a_fault(tmp_path, victim, number, stop)


@pytest.mark.parametrize("number", range(2))
def test_a_rank_dies_as_work_returns(tmp_path, number):
    def rank():
        calls = []

        def work(comm, state):
            calls.append(comm.size)
            comm.barrier()  # or a slow rank could hear of the death before its first call
            if comm.rank == 1 and comm.size == 3:
                at_step(number, die, tmp_path, [(Context, "run")])
            return state.x

        return pc.elastic(work, {"x": 7}), calls

    with Crowd(3) as crowd:
        first, lost, last = (one.outcome() for one in crowd.found(hasty(rank)))
    assert lost == LOST and first == last and first in [(7, [3]), (7, [3, 2])]


@pytest.mark.parametrize("commit", ["admission", "return"])
def test_a_commit_whose_barrier_fails_on_one_rank_only(tmp_path, commit):
    """The others have gone on, so it must follow them, and not take them for dead."""

    def doubter():
        original = Context.run

        def fail_afterwards(context, codes, description, body):
            result = original(context, codes, description, body)
            if description is recovery._COMMIT:
                Context.run = original
                context.engine.fail(error := pc.PeerError("it seems that a rank was lost"))
                raise error
            return result

        Context.run = fail_afterwards
        return count(tmp_path)

    with Crowd(3) as crowd:
        ranks = [crowd.start(hasty(count, tmp_path), rank) for rank in (0, 1)]
        ranks.append(crowd.start(doubter, 2))
        if commit == "admission":
            ranks.append(crowd.start(lambda: count(tmp_path)))
        until(lambda: runs_at(tmp_path, len(ranks), *ranks))
        outcomes = finish(tmp_path, ranks)
    assert outcomes == [(outcomes[0][0], 0, len(ranks))] * len(ranks)


@pytest.mark.parametrize("takeover", [True, False])
def test_ranks_that_are_started_again_rejoin(tmp_path, takeover):
    """Without the takeover, it is as if the survivor were on another host."""

    def rank(initial):
        if initial == "added" and not takeover:
            port._is_here = lambda host: False
        return count(tmp_path, initial)

    with Crowd(2) as crowd:
        founders = crowd.found(hasty(rank, "first"))
        added = crowd.start(lambda: rank("added"))
        until(lambda: runs_at(tmp_path, 3, added))
        for founder in founders:
            founder.kill()
        until(lambda: runs_at(tmp_path, 1, added))
        again = crowd.found(lambda: rank("again"))  # enough of them to found a job
        until(lambda: runs_at(tmp_path, 3, *again))
        outcomes = finish(tmp_path, [added, *again])
    assert outcomes == [(outcomes[0][0], "first", 3)] * 3


def busy(folder, initial):
    """Holds the GIL from when it makes the file `busy` until the pipe `gate` is opened."""
    restore = Commits.restore

    def hold(commits, state):
        Commits.restore, libc = restore, ctypes.PyDLL(None)  # whose calls keep the GIL
        os.mkfifo(folder / "gate")
        libc.mkdir(bytes(folder / "busy"), 0o700)
        libc.open(bytes(folder / "gate"), os.O_RDONLY)
        restore(commits, state)

    Commits.restore = hold
    return count(folder, initial)


def test_rank_0_waits_for_a_busy_member_that_has_its_address(tmp_path):
    def again():
        newcomer.ANSWER_SECONDS, finds_job, tries = 0.5, Newcomer.finds_job, itertools.count()
        Newcomer.finds_job = lambda self: (
            (tmp_path / f"try{next(tries)}").touch() or finds_job(self)
        )
        return count(tmp_path, "again")

    with Crowd(1) as crowd:
        member = crowd.start(hasty(busy, tmp_path, "first"), 0)
        until((tmp_path / "busy").exists)
        descriptors = psutil.Process(member.process.pid).num_fds
        before, restarted = descriptors(), crowd.start(again, 0)
        until(lambda: (tmp_path / "try3").exists() or not restarted.process.is_alive())
        assert restarted.process.is_alive(), restarted.outcome()
        until(lambda: descriptors() <= before + 1)  # it keeps none that was hung up
        (tmp_path / "gate").write_bytes(b"")
        until(lambda: runs_at(tmp_path, 2, restarted))
        outcomes = finish(tmp_path, [member, restarted])
    assert outcomes == [(outcomes[0][0], "first", 2)] * 2


def test_no_second_job_starts_while_the_survivor_holds_the_gil(tmp_path):
    def again():
        join, finds_job = growth.join, Newcomer.finds_job
        growth.join = lambda one: (tmp_path / "joining").touch() or join(one)
        # The time before its port opens, as with a slow name server, must not count.
        Newcomer.finds_job = lambda self: time.sleep(founding.LISTEN_SECONDS) or finds_job(self)
        return count(tmp_path, "again")

    with Crowd(1) as crowd:
        founder = crowd.start(hasty(count, tmp_path, "first"), 0)
        added = crowd.start(lambda: busy(tmp_path, "added"))
        until((tmp_path / "busy").exists)
        founder.kill()
        founder = crowd.start(again, 0)
        until(lambda: (tmp_path / "joining").exists() or runs_at(tmp_path, 1, founder))
        assert not runs_at(tmp_path, 1, founder)
        (tmp_path / "gate").write_bytes(b"")
        until(lambda: runs_at(tmp_path, 2, founder))
        outcomes = finish(tmp_path, [added, founder])
    assert outcomes == [(outcomes[0][0], "first", 2)] * 2


def test_a_founder_that_is_lost_before_the_start_is_waited_for(tmp_path):
    def doomed():
        Group.connect = die
        count(tmp_path)

    with Crowd(3) as crowd:
        ranks = [crowd.start(hasty(count, tmp_path), rank) for rank in (0, 1)]
        assert crowd.start(doomed, 2).outcome() == LOST
        ranks.append(crowd.start(hasty(count, tmp_path), 2))
        assert finish(tmp_path, ranks) == [(0, 0, 3)] * 3


def test_a_job_whose_state_is_lost_fails(tmp_path):
    def holder():
        share = Commits.share
        Commits.share = lambda commits, comm: die() if comm.size > 1 else share(commits, comm)
        count(tmp_path)

    with Crowd(1) as crowd:
        crowd.start(hasty(holder), 0)
        error = crowd.start(lambda: count(tmp_path)).outcome()
    # It may also have been lost just before the newcomer knew that it was in.
    assert isinstance(error, pc.PeerError), error
    assert "held the job's state has been lost" in str(error) or "has ended" in str(error)


def test_min_size(tmp_path):
    with Crowd(2) as crowd:
        ranks = crowd.found(hasty(count, tmp_path, min_size=3))
        ranks.append(crowd.start(lambda: count(tmp_path, min_size=3)))
        until(lambda: runs_at(tmp_path, 3, *ranks))
        ranks.pop(0).kill()
        ranks.append(crowd.start(lambda: count(tmp_path, min_size=3)))
        until(lambda: runs_at(tmp_path, 3, *ranks))
        assert {size for _, _, size in finish(tmp_path, ranks)} == {3}
    assert not list(tmp_path.glob("[12] *"))
    with Crowd(1) as crowd:
        error = crowd.start(hasty(count, tmp_path, min_size=2, join_timeout=0.2), 0).outcome()
    assert isinstance(error, pc.CollectiveTimeout) and "only 1 of min_size=2" in str(error)


def test_changes_since_the_last_commit_are_undone():
    def work(comm, state):
        if comm.size == 2:
            return vars(state)
        state.items.append(comm.size)
        state.extra = "kept"
        state.commit()
        state.items.append("undone")
        state.later = "undone"
        with contextlib.suppress(ValueError), comm.split(0) as part:
            if comm.rank == 0:
                raise KeyError("a bug on one rank")
            part.barrier()

    with Crowd(3) as crowd:
        ranks = crowd.found(hasty(pc.elastic, work, {"items": []}))
        error, *states = (one.outcome() for one in ranks)
    assert isinstance(error, KeyError) and states == [{"items": [3], "extra": "kept"}] * 2


@pytest.mark.parametrize(
    ("work", "kind", "text"),
    [
        (lambda comm, _: comm.rank and comm.barrier(), pc.MismatchError, "work has returned"),
        (lambda comm, _: comm.recv(1 - comm.rank), pc.CollectiveTimeout, "timeout ran out"),
    ],
)
def test_a_failure_that_would_come_back_is_raised(work, kind, text):
    with Crowd(2) as crowd:
        errors = [one.outcome() for one in crowd.found(hasty(pc.elastic, work, {}), timeout=0.4)]
    assert all(isinstance(error, kind) for error in errors) and text in str(errors[0]), errors


@pytest.mark.heavy
def test_elastic_twice_and_shrink_afterwards():
    def rank(comm):
        first = pc.elastic(lambda comm, state: state.x, {"x": comm.rank + 1})
        second = pc.elastic(lambda comm, state: state.commit() or state.y, {"y": first + 1})
        if comm.rank == 0:
            return die()
        with pytest.raises(pc.PeerError):
            pc.init().barrier()
        return second, comm.shrink().size

    assert pc.run(rank, 3) == [None, (2, 2), (2, 2)]


@pytest.mark.parametrize(
    ("arguments", "keywords", "kind", "text"),
    [
        ((None, {}), {}, TypeError, "work must be a function"),
        ((print, [1]), {}, TypeError, "state must be a dict"),
        ((print, {1: 2}), {}, TypeError, "must be strings"),
        ((print, {"commit": 2}), {}, ValueError, "item named 'commit'"),
        ((print, {}), {"min_size": 0}, ValueError, "min_size=0"),
        ((lambda _, state: state.stpe, {"step": 0}), {}, AttributeError, r"has \['step'\]"),
    ],
)
def test_bad_arguments(arguments, keywords, kind, text):
    with pytest.raises(kind, match=text):
        pc.elastic(*arguments, **keywords)


def test_a_step_is_done_again_if_a_rank_was_lost_before_its_commit(tmp_path):
    def work(comm, state):
        while state.step < 3:
            if (state.step, comm.rank, comm.size) == (1, 2, 3):
                until(lambda: len(list(tmp_path.glob("1.*"))) == 4)
                die()
            for part in range(6)[comm.shard(6)]:
                (tmp_path / f"{state.step}.{part}").touch()
            state.step += 1
            state.commit()
        return comm.size

    with Crowd(3) as crowd:
        outcomes = [one.outcome() for one in crowd.found(hasty(pc.elastic, work, {"step": 0}))]
    assert outcomes == [2, 2, LOST] and len(list(tmp_path.iterdir())) == 3 * 6


def test_an_item_that_cannot_be_sent_is_refused_at_its_first_commit():
    def work(comm, state):
        state.commit()
        state.model = object()
        state.commit()

    with Crowd(2) as crowd:
        ranks = crowd.found(hasty(pc.elastic, work, {"model": None}, allow_pickle=False))
        for error in (one.outcome() for one in ranks):
            assert isinstance(error, TypeError) and "state.model could not" in str(error)


def test_an_item_is_not_tried_again_when_another_changes_its_type():
    class Model:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            pickled.append(self)
            return int, ()

    def work(comm, state):
        state.model = Model()
        for state.loss in (None, 1.0, None, 2):
            state.commit()
            counts.append(len(pickled))
        return counts

    pickled, counts = [], []
    with Crowd(2) as crowd:
        for first, *later in (one.outcome() for one in crowd.found(hasty(pc.elastic, work, {}))):
            assert first and later == [first] * 3


def test_a_commit_matches_no_other_call():
    def work(comm, state):
        return comm.allreduce(0, "or") if comm.rank else state.commit()

    with Crowd(2) as crowd:
        for error in (one.outcome() for one in crowd.found(hasty(pc.elastic, work, {}))):
            assert isinstance(error, pc.MismatchError)
            assert "rank 0 called grow() or state.commit()" in str(error)


@pytest.mark.parametrize(
    ("call", "notice"),
    [
        ("pc.elastic(print, {}, min_size=2, join_timeout=1)", "the job has 1 of min_size=2 ranks"),
        ("pc.join(sys.argv[1], 'token', join_timeout=1)", "this process still waits to join 127."),
    ],
)
def test_a_long_wait_for_newcomers_or_for_admission_says_why(tmp_path, call, notice):
    command = [sys.executable, script(tmp_path, call), free_address()]
    said = run(command, {"PYCOLLECTIVE_REPORT_AFTER": "0.01"}, check=False).stderr
    assert said.count(f"after 0.01 s, {notice}") == 1 and "CollectiveTimeout" in said
