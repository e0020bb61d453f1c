"""The survivors' agreement, on a simulated network with seeded delays and failures.

Every call that a rank makes on the network is a step, at which messages may arrive, ranks may die
(also halfway through sending a vote), and connections may be reset.
"""

import collections
import contextlib
import itertools
import random

import pytest

from pycollective._comm.agreement import Agreement, Vote
from pycollective._core.codes import Health

CUT, END, CLOSED = "cut", "end", "closed"  # besides votes, what a connection can deliver


class Died(Exception):
    pass


class Rank:
    """The `Network` of one rank, and the loop of _recovery."""

    def __init__(self, world, number):
        self.world, self.number = world, number
        self.inbox, self.seen = collections.deque(), {}  # health, if it is not REACHABLE
        self.has_cut, self.was_cut_by = set(), set()
        self.agreement = self.proposed = self.prepared = self.result = None
        self.state = "busy"  # then "voting" or "connecting"; at last "done", "stopped" or "dead"
        self.opened, self.entered, self.closed = set(), set(), set()

    def step(self):
        self.world.disturb()
        if self.state == "dead":
            raise Died

    def health(self, rank):
        self.step()
        return self.seen.get(rank, Health.REACHABLE)

    def cut_off(self, ranks):
        for rank in ranks - self.has_cut:
            self.has_cut.add(rank)
            self.seen.setdefault(rank, Health.CUT_OFF)
            self.world.post(self.number, rank, CUT)

    def send(self, rank, vote):
        self.step()
        self.world.post(self.number, rank, vote)

    def receive(self):
        self.step()
        return self.inbox.popleft() if self.inbox else None

    def open(self, members):
        self.closed.add(self.proposed)
        self.proposed = members
        self.opened.add(members)

    def take(self, sender, message):
        if message is CUT:
            self.was_cut_by.add(sender)
            self.cut_off({sender})
        elif message is CLOSED:
            if sender not in self.was_cut_by:
                self.seen[sender] = Health.GONE
        elif message is END:
            hosts = self.world.hosts
            if hosts[sender] == hosts[self.number] and sender not in self.was_cut_by:
                self.seen[sender] = Health.GONE
            else:
                self.cut_off({sender})
        else:
            self.inbox.append((sender, message))

    def run(self):
        if self.state == "busy":
            self.state = "voting"
            size = len(self.world.ranks)
            self.agreement = Agreement(self.number, size, self, frozenset(), self.prepared)
        elif self.state == "connecting":
            self.connect()
        elif self.state == "voting":
            if self.agreement.poll():
                self.state = "connecting"
                self.entered.add(self.proposed)
                assert all(self.proposed in self.world.ranks[r].opened for r in self.proposed)
            elif self.agreement.decision:
                assert self.agreement.decision == self.prepared
                self.state, self.result = "done", self.prepared
                self.closed.add(self.proposed)

    def connect(self):
        group, members = self.proposed, [self.world.ranks[rank] for rank in self.proposed]
        if any(group in one.closed or one.number in self.seen for one in members):
            self.state = "voting"
        elif all(group in one.entered for one in members) or self.world.rng.random() < 0.1:
            self.closed.add(self.prepared)
            self.state, self.prepared, self.proposed = "voting", group, None
            self.agreement.prepared()

    def stop(self):
        self.state = "stopped"
        self.closed |= self.opened
        self.agreement.withdraw()


class World:
    def __init__(self, seed, faults, hosts):
        self.rng = rng = random.Random(seed)
        size = rng.randint(2, 6)
        self.hosts = [rng.randrange(hosts) for _ in range(size)]
        self.ranks = [Rank(self, number) for number in range(size)]
        self.wires = {pair: collections.deque() for pair in itertools.permutations(range(size), 2)}
        self.broken, self.steps = set(), 0
        self.pace = rng.choice([0.05, 0.3, 0.9])
        self.faults = {
            rng.randrange(1, rng.choice([3, 20, 60]) * size**2): rng.choice(faults)
            for _ in range(rng.randint(1, 4))
        }

    def post(self, sender, receiver, message):
        if (sender, receiver) not in self.broken:
            self.wires[sender, receiver].append(message)

    def end(self, sender, receiver):
        """Between hosts, what was on its way may be lost."""
        if (sender, receiver) not in self.broken:
            self.broken.add((sender, receiver))
            wire = self.wires[sender, receiver]
            while wire and self.hosts[sender] != self.hosts[receiver] and self.rng.random() < 0.7:
                wire.pop()
            wire.append(END)

    def disturb(self):
        self.steps += 1
        if fault := self.faults.pop(self.steps, None):
            fault(self)
        while self.rng.random() < self.pace and self.deliver():
            pass

    def deliver(self):
        if busy := [pair for pair, wire in self.wires.items() if wire]:
            sender, receiver = self.rng.choice(busy)
            self.ranks[receiver].take(sender, self.wires[sender, receiver].popleft())
        return busy

    def kill(self):
        victim = self.rng.choice(self.ranks)
        victim.state = "dead"
        for other in self.ranks:
            if other is not victim:
                self.end(victim.number, other.number)

    def partition(self):
        side = {host for host in self.hosts if self.rng.random() < 0.5}
        for a, b in self.wires:
            if (self.hosts[a] in side) != (self.hosts[b] in side):
                self.end(a, b)

    def suspect(self):
        """One rank misses the heartbeats of another, which is alive."""
        a, b = self.rng.sample(self.ranks, 2)
        a.cut_off({b.number})

    def settle(self):
        """Runs until every rank has ended. One without a quorum stops once all is quiet."""
        speeds = [self.rng.choice([1, 1, 10]) for _ in self.ranks]
        for turn in range(1, 5000):
            active = [rank for rank in self.ranks if rank.state in ("busy", "voting", "connecting")]
            if not active:
                return
            (rank,) = self.rng.choices(active, [speeds[one.number] for one in active])
            self.disturb()
            with contextlib.suppress(Died):
                rank.run()
                quiet = turn > 500 and not any(self.wires.values())
                if quiet and rank.state == "voting" and not rank.agreement.has_quorum:
                    rank.stop()
        pytest.fail(f"it never ended: {[rank.state for rank in self.ranks]}")

    def outcome(self):
        """The group that was chosen, if any."""
        self.settle()
        results = {rank.result for rank in self.ranks if rank.result}
        assert len(results) <= 1, "two groups went on"
        for rank in self.ranks:
            assert rank.result is None or rank.number in rank.result
        return results.pop() if results else None


SEEDS = [range(300), pytest.param(range(300, 1500), marks=pytest.mark.heavy)]


@pytest.mark.parametrize("seeds", SEEDS)
def test_on_one_host_every_survivor_gets_the_one_group(seeds):
    with_a_dead_member = 0
    for seed in seeds:
        world = World(seed, [World.kill], hosts=1)
        group = world.outcome()
        assert all(rank.state == "dead" or rank.result == group for rank in world.ranks), seed
        with_a_dead_member += any(not world.ranks[rank].result for rank in group or ())
    assert with_a_dead_member > len(seeds) / 50, "few ranks died at the moment of decision"


@pytest.mark.parametrize("seeds", SEEDS)
def test_between_hosts_a_majority_of_survivors_goes_on(seeds):
    for seed in seeds:
        world = World(seed, [World.kill], hosts=4)
        group = world.outcome()
        alive = [rank for rank in world.ranks if rank.state != "dead"]
        if 2 * len(alive) > len(world.ranks):
            assert group and all(rank.result == group for rank in alive), seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_no_mix_of_deaths_resets_and_false_suspicions_gives_two_groups(seeds):
    split = 0
    for seed in seeds:
        world = World(seed, [World.kill, World.partition, World.suspect], hosts=3)
        split += bool(world.outcome() and any(rank.state == "stopped" for rank in world.ranks))
    assert split > len(seeds) / 10, "few jobs were split"


def test_a_failure_during_a_commit_gives_one_outcome():
    """Ranks that have passed the barrier move to the grown group, and close the old one."""
    seeds, outcomes = range(300), collections.Counter()
    for seed in seeds:
        world = World(seed, [World.kill, World.partition, World.suspect], hosts=3)
        rng, grown = world.rng, frozenset(range(len(world.ranks) + 1))
        prepared = [rank for rank in world.ranks if rng.random() < 0.85]
        for rank in prepared:
            rank.prepared = grown
            if prepared == world.ranks and rng.random() < 0.4:
                rank.state, rank.result = "done", grown
                for other in set(range(len(world.ranks))) - {rank.number}:
                    if rng.random() < 0.5:
                        world.post(rank.number, other, Vote(prepared=grown, decided=True))
                    world.post(rank.number, other, CLOSED)
        outcomes[world.outcome() == grown] += 1
    assert min(outcomes[True], outcomes[False]) > len(seeds) / 5
