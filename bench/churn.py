"""Keeps an elastic job of 4 to 8 ranks under a kill, stop, partition or arrival every 0.5 to 2 s.

    python bench/churn.py [--seconds 3600] [--seed 0] [--hosts 1,3] [--publish]

Each step is checked against the serial result. It exits with 1 on a hang, on a step that is wrong,
lost or repeated, if a rank ends that nobody harmed, or if a target is missed. Three hosts are
network namespaces, which need root. The jobs run side by side for --seconds. The times are taken
before that, from each job alone, in a run of two minutes at most.

One rank is spared for the first half, so that a leak has time to show in it. A longer --pause
between the steps of the long run leaves cores for other work.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before NumPy starts threads, since we fork

import argparse
import collections
import concurrent.futures
import math
import multiprocessing
import random
import signal
import statistics
import subprocess
import sys
import time

import report
from churn_job import LIMIT, SILENCE, Failure, Job, require
from churn_rank import PAUSE

import pycollective as pc

FEWEST, MOST = 4, 8
TIMED_SECONDS = 120
RESOURCES = {"MiB of memory": 4, "threads": 1, "descriptors": 2}  # and the growth that is level


class Churn:
    """Chooses the faults. It never leaves a job that shrink's rule would stop."""

    def __init__(self, host_count, seed, fresh):
        self.job = Job(MOST, host_count, fresh, self._hear)
        self.counts, self.recoveries, self.admissions = collections.Counter(), [], []
        self.founders = []
        self.usage = []  # the rank, the job's size, and that rank's resources
        self._rng, self._label = random.Random(seed), f"{host_count} host{'s' * (host_count > 1)}"
        self._waiting = {}  # the newcomers' commands, and the member that each dials
        self._stopped, self._parted, self._spared = [], None, None
        self._leaving = {}  # the commands that must end, and since when
        self._killed = None  # a rank, when, and the survivors that have yet to take a step

    def _hear(self, rank, event):
        if event["kind"] == "usage":
            self.usage.append((rank, event["size"], event["usage"]))
        if event["kind"] != "step":
            return
        if rank.command in self._waiting:
            del self._waiting[rank.command]
            self.admissions.append(event["time"] - rank.arrived)
        if self._killed and self._killed[0].pid not in event["members"]:
            _, when, survivors = self._killed
            survivors.discard(rank)
            if not survivors:
                self.recoveries.append(event["time"] - when)
                self._killed = None

    def _can_lose(self, ranks):
        left = len(set(self.job.healthy) - set(ranks))
        others = len(self.job.members) + len(self._waiting) - left
        return bool(ranks) and self._spared not in ranks and left >= FEWEST and left > others

    def _abandon(self, newcomer):
        """Kills a newcomer, at whatever stage of its admission."""
        self.job.until(lambda: newcomer.ranks, "a newcomer's start")
        self._waiting.pop(newcomer, None)
        self.job.kill(*newcomer.ranks)
        self._leaving[newcomer] = time.monotonic()

    def _lose(self, ranks):
        self._killed = None
        for rank in ranks:
            rank.harmed = True
        for newcomer in [one for one, contact in self._waiting.items() if contact in ranks]:
            self._abandon(newcomer)  # it knows no other address

    def kill(self, rank):
        whole, when = self.job.is_whole(MOST), time.monotonic()
        self.job.kill(rank)
        self._lose([rank])
        self._leaving[rank.command] = when
        self.counts["kill of rank 0"] += rank.pid == self.job.members[0]
        if whole:
            self._killed = rank, when, set(self.job.healthy)

    def stop(self, rank):
        self.job.signal([rank], signal.SIGSTOP)
        self._lose([rank])
        self._stopped.append(rank)

    def brief_stop(self, rank):
        self._killed = None
        self.job.signal([rank], signal.SIGSTOP, harm=False)
        self.job.watch(self._rng.uniform(0, SILENCE / 5))
        self.job.signal([rank], signal.SIGCONT, harm=False)

    def partition(self, host):
        self.job.plug(host, False)
        self._parted = host, self._on(host)
        self._lose(self._on(host))

    def brief_partition(self, host):
        self._killed = None
        self.job.plug(host, False)
        self.job.watch(self._rng.uniform(0, SILENCE / 10))
        self.job.plug(host, True)

    def arrival(self, host):
        """A scheduler starts a lost rank again, or else `run --join` dials any member."""
        job, rng = self.job, self._rng
        first = next((rank for rank in job.healthy if rank.command.slot == 0), None)
        free = set(range(MOST if first else 1)) - {command.slot for command in job.commands}
        slots = [slot for slot in sorted(free) if job.host_of(slot) == host]
        if slots and rng.random() < 0.6:
            newcomer, contact = job.schedule(rng.choice(slots)), first
        else:
            contact = rng.choice(job.healthy)
            newcomer = job.launch("-n", 1, "--join", contact.address, host=host)
        self._waiting[newcomer] = contact
        if (luck := rng.random()) < 0.2:  # a loss in mid-admission
            job.until(lambda: newcomer.ranks, "a newcomer's start")
            job.watch(rng.uniform(0, 0.04))
            victim = newcomer.ranks[0] if luck < 0.1 else rng.choice(job.healthy)
            if victim in job.healthy and self._can_lose([victim]):
                self.kill(victim)
            elif victim.command in self._waiting and len(job.healthy) > MOST // 2:
                self._abandon(newcomer)

    def _on(self, host):
        return [rank for rank in self.job.healthy if rank.command.host == host]

    def _strike(self):
        job, count = self.job, len(self.job.hosts)
        victims = [rank for rank in job.healthy if self._can_lose([rank])]
        joined = [h for h in range(count or 1) if not self._parted or h != self._parted[0]]
        fewest = min(len(self._on(host)) for host in joined)
        emptiest = [host for host in joined if len(self._on(host)) == fewest]
        room = len(job.members) + len(self._waiting) < MOST
        calm = [] if self._parted or self._waiting else range(count)
        choices = [
            (self.arrival, 10, emptiest * room),
            (self.kill, 4, victims),
            (self.stop, 1, victims),
            (self.brief_stop, 0.5, job.healthy),
            (self.partition, 1, [host for host in calm if self._can_lose(self._on(host))]),
            (self.brief_partition, 0.5, calm),
        ]
        choices = [choice for choice in choices if choice[2]]
        [(fault, _, targets)] = self._rng.choices(choices, [weight for _, weight, _ in choices])
        self.counts[fault.__name__.removeprefix("brief_")] += 1
        fault(self._rng.choice(targets))

    def _tend(self):
        """Releases the ranks that the job has gone on without, and looks for hangs and deaths."""
        job, now = self.job, time.monotonic()
        for rank in [rank for rank in self._stopped if rank.pid not in job.members]:
            self._stopped.remove(rank)
            job.signal([rank], signal.SIGCONT)
            self._leaving[rank.command] = now
        if self._parted and not any(rank.pid in job.members for rank in self._parted[1]):
            job.plug(self._parted[0], True)
            self._leaving.update((rank.command, now) for rank in self._parted[1])
            self._parted = None
        for command in [one for one in job.commands if one.process.poll() is not None]:
            harmed = any(rank.harmed for rank in command.ranks)
            require(harmed, f"{command.name} ended, though nobody harmed it")
            require(job.status(command), f"{command.name} was lost, yet ended with status 0")
            job.forget(command)
        self._leaving = {one: when for one, when in self._leaving.items() if one in job.commands}
        require(now - job.stepped < LIMIT, "the job hung")
        for command, since in self._leaving.items():
            require(now - since < LIMIT, f"{command.name} was lost, and has hung")
        for command in self._waiting:
            require(now - command.began < LIMIT, f"{command.name} was never admitted")

    def _is_calm(self):
        self._tend()
        busy = self._waiting or self._stopped or self._parted or self._leaving
        return not busy and self.job.is_whole(len(self.job.members))

    def totals(self):
        counts = ", ".join(f"{name} ×{count}" for name, count in sorted(self.counts.items()))
        return f"{self._label}: {self.job.step:,} steps were right; {counts}"

    def run(self, seconds):
        with self.job as job:
            for slot in range(MOST):
                job.schedule(slot)
            job.until(lambda: job.is_whole(MOST), "the first step")
            self.founders = job.healthy
            self._spared = self.founders[-1]
            began = due = shown = time.monotonic()
            while (now := time.monotonic()) < began + seconds:
                job.watch(0.05)
                self._tend()
                if now > began + seconds / 2:
                    self._spared = None
                if now > due:
                    due = now + self._rng.uniform(0.5, 2)
                    self._strike()
                if now > shown + 60:
                    shown = now
                    print(f"{now - began:5.0f} s, {self.totals()}", flush=True)
            job.until(self._is_calm, "the last faults to pass")
            job.finish()
        print(self.totals(), flush=True)


def growth(samples):
    """Returns how much more of each resource the last third of the samples had than the first.

    A rank needs more in a larger job, so only samples of one size are compared.
    """
    third, found = len(samples) // 3, []
    for size in range(FEWEST, MOST + 1):
        ends = samples[:third], samples[len(samples) - third :]
        early, late = ([usage for _, n, usage in end if n == size] for end in ends)
        if min(len(early), len(late)) >= 8:  # its descriptors vary with the peers that it has met
            before, after = (
                map(statistics.median, zip(*end, strict=True)) for end in (early, late)
            )
            found.append([b - a for a, b in zip(before, after, strict=True)])
    return [max(column) for column in zip(*found, strict=True)]


def measure(host_count, seconds, pause, args):
    os.environ["BENCH_PAUSE"] = pause
    churn = Churn(host_count, args.seed, args.fresh)
    try:
        churn.run(seconds)
    except Failure as failure:
        return print(f"{churn.totals()}\nFAILED: {failure}", flush=True)
    elder = growth([sample for sample in churn.usage if sample[0] is churn.founders[-1]])
    everyone = growth(churn.usage)
    return {
        "steps": churn.job.step,
        "founders": sum(not rank.harmed for rank in churn.founders),
        "counts": churn.counts,
        "recoveries": churn.recoveries,
        "admissions": churn.admissions,
        "growth": [max(pair) for pair in zip(elder or everyone, everyone, strict=False)],
    }


def idle_costs():
    """Returns the microseconds of a small allreduce, and of an idle grow() and commit()."""

    def work(comm, state):
        calls = (lambda: comm.allreduce(1)), (lambda: comm.grow()), (lambda: state.commit())
        rounds = [[], [], []]
        for _ in range(15):
            for call, times in zip(calls, rounds, strict=True):
                began = time.perf_counter()
                for _ in range(500):
                    call()
                times.append((time.perf_counter() - began) / 500 * 1e6)
        return comm.rank, [statistics.median(times) for times in rounds]

    rank, costs = pc.elastic(work, {"step": 0})
    if rank == 0:
        print(*costs)


def judge_idle_costs(targets):
    rows = []
    for transport in ("shm", "tcp"):
        command = [sys.executable, "-m", "pycollective", "run", "-n", "2", __file__, "--idle-rank"]
        env = {**os.environ, "PYCOLLECTIVE_TRANSPORT": transport}
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
        allreduce, grow, commit = costs = list(map(float, output.split()))
        # A method in Python takes a microsecond, which is more than shared memory's allreduce.
        targets.at_most(f"{transport}: µs of an idle grow()", grow, round(1.5 * allreduce + 2, 2))
        targets.at_most(f"{transport}: µs of commit()", commit, round(1.5 * allreduce + 5, 2))
        rows.append([transport, *map(report.figure, costs)])
    return report.table(["µs on 2 ranks", "`allreduce(1)`", "`grow()`", "`commit()`"], rows)


def judge(targets, label, found, alone):
    """Returns a column of the table."""
    column = {"steps, all equal to the serial ones": f"{found['steps']:,}"}
    for name in ("kill", "stop", "partition", "arrival"):
        column[f"{name}s"] = f"{found['counts'][name]:,}"
    column["founders left at the end"] = found["founders"]
    for what, times in [
        ("from a kill at 8 ranks to every survivor's next step", alone["recoveries"]),
        ("from a newcomer's call to its first step", alone["admissions"]),
    ]:
        if times:
            targets.at_most(f"{label}: s {what}, median", statistics.median(times), 0.2)
        column[f"ms {what}, median"] = report.figure(statistics.median(times or [math.nan]) * 1000)
    for (name, limit), more in zip(RESOURCES.items(), found["growth"], strict=False):
        targets.at_most(f"{label}: growth in a rank's {name}", more, limit)
        column[f"growth in a rank's {name}"] = f"{more:.1f}"
    return column


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=3600)
    add("--pause", default=PAUSE, help="the seconds between steps")
    add("--seed", type=int, default=0)
    add("--hosts", default="1,3", help="the number of hosts of each run")
    add("--fresh", action="store_true", help="start an interpreter for each rank, and fork none")
    add("--no-targets", action="store_true", help="check only that the job is right")
    add("--publish", action="store_true", help="write the tables into docs/performance.md")
    add("--idle-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.idle_rank:
        return idle_costs()
    counts = list(map(int, args.hosts.split(",")))
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(len(counts), context) as pool:

        def start(count, seconds, pause=PAUSE):
            return pool.submit(measure, count, seconds, pause, args)

        timed = [] if args.no_targets else counts
        alone = [start(count, min(args.seconds, TIMED_SECONDS)).result() for count in timed]
        together = [start(count, args.seconds, args.pause) for count in counts]
        results = [run.result() for run in together]
    if (failed := not all(alone + results)) or args.no_targets:
        return int(failed)
    targets, labels = report.Targets(), [f"{n} host{'s' * (n > 1)}" for n in counts]
    columns = [judge(targets, *runs) for runs in zip(labels, results, alone, strict=True)]
    rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[0]]
    text = report.table([f"in {args.seconds:,.0f} s", *labels], rows)
    text += f"\n\n{judge_idle_costs(targets)}"
    if args.publish:
        report.publish("performance.md", "churn", text)
    else:
        print(f"\n{text}\n")
    return targets.finish()


if __name__ == "__main__":
    sys.exit(main())
