"""The trials of faults.py on elastic jobs. Each gets a job that has not started, and its dice."""

import signal

from churn_job import require


def _running(job, rng):
    job.until(lambda: job.is_whole(job.size), "the first step")
    job.watch(rng.uniform(0, 0.01))


def _scheduled(job, rng):
    for slot in rng.sample(range(job.size), job.size):
        job.schedule(slot)
    _running(job, rng)


def _listening(job, rng):
    job.launch("-n", job.size, "--listen", job.address)
    _running(job, rng)


def _restart(job, rng, lost):
    """Waits for the ranks to fail, and starts them again in any order, as a scheduler would."""
    for rank in rng.sample(lost, len(lost)):
        require(job.status(rank.command), f"{rank.pid} was lost, yet ended with status 0")
        job.schedule(rank.command.slot)
    job.until(lambda: job.is_whole(job.size), "the restarted ranks")


def respawn(job, rng):
    """A rank is killed, and maybe a second one while the first is being replaced."""
    launcher = job.launch("-n", job.size, "--respawn", 2)
    _running(job, rng)
    job.kill(rng.choice(job.healthy))
    if job.size > 2 and rng.random() < 0.7:
        job.watch(rng.uniform(0, 0.08))
        job.kill(rng.choice([rank for rank in launcher.ranks if not rank.harmed]))
    job.until(lambda: job.is_whole(job.size), "the replacements")


def wipeout(job, rng):
    """Every holder of the state is killed, so the job must fail and not start anew."""
    launcher = job.launch("-n", job.size, "--respawn", job.size)
    _running(job, rng)
    founders = job.healthy
    job.signal(founders, signal.SIGSTOP)
    for rank in rng.sample(founders, job.size):
        job.kill(rank)
        job.watch(rng.uniform(0, 0.02))
    require(job.status(launcher), "the launcher ended with status 0")
    started = [rank.pid for rank in launcher.ranks if rank.starts and rank not in founders]
    require(not started, f"{started} began to work without the state")


def arrival(job, rng):
    """Two launchers add ranks at about the same time, through any members."""
    _listening(job, rng)
    counts = rng.randint(1, 2), 1
    for count in counts:
        job.launch("-n", count, "--join", rng.choice(job.healthy).address)
        job.watch(rng.uniform(0, 0.03))
    job.until(lambda: job.is_whole(job.size + sum(counts)), "the newcomers")


def admission(job, rng):
    """A newcomer or a member is killed in mid-admission, and then another newcomer comes."""
    _listening(job, rng)
    founders, contact = job.healthy, job.healthy[0]
    first = job.launch("-n", 1, "--join", job.address)
    job.until(lambda: first.ranks, "the newcomer's start")
    job.watch(rng.uniform(0, 0.04))
    victim = rng.choice([first.ranks[0], first.ranks[0], contact, rng.choice(founders)])
    job.kill(victim)
    survivors = [rank for rank in founders if rank is not victim]
    second = job.launch("-n", 1, "--join", rng.choice(survivors).address)
    job.until(lambda: second.ranks and second.ranks[0] in job.healthy, "the second newcomer")
    if victim is contact and first.ranks[0] not in job.healthy:
        job.kill(*first.ranks)  # it knows no other address
    size = len(survivors) + 1 + (not first.ranks[0].harmed)
    job.until(lambda: job.is_whole(size), "the first newcomer")


def stranger(job, rng):
    """A newcomer with the wrong token must fail, and disturb nothing."""
    _listening(job, rng)
    other = job.launch("-n", 1, "--join", job.address, TOKEN="wrong", JOIN_TIMEOUT=0.2)
    require(job.status(other), "a newcomer with the wrong token ended with status 0")
    step = job.step
    job.until(lambda: job.step > step + 1, "the next step")
    require([rank.starts for rank in job.healthy] == [1] * job.size, "the job was disturbed")


def restart(job, rng):
    """Any ranks but one are killed, and a scheduler starts them again."""
    _scheduled(job, rng)
    lost = rng.sample(job.healthy, rng.choice([1, rng.randrange(1, job.size)]))
    job.kill(*lost)
    _restart(job, rng, lost)


def freeze(job, rng):
    """A rank is stopped until the job has gone on. It must then fail, and can come back."""
    _scheduled(job, rng)
    victim = rng.choice(job.healthy[job.size == 2 :])  # half needs the lowest to go on
    job.signal([victim], signal.SIGSTOP)
    job.until(lambda: job.is_whole(job.size - 1), "the job to go on")
    job.signal([victim], signal.SIGCONT)
    _restart(job, rng, [victim])


def partition(job, rng):
    """One of three hosts is cut off. Its ranks must fail, and come back when it is whole again."""
    _scheduled(job, rng)
    host = rng.randrange(job.size == 2, min(job.size, 3))
    lost = [rank for rank in job.healthy if rank.command.host == host]
    if 2 * len(lost) == job.size and host == 0:  # the half with the lowest goes on
        lost = [rank for rank in job.healthy if rank not in lost]
    job.plug(host, False)
    for rank in lost:
        rank.harmed = True
    job.until(lambda: job.is_whole(job.size - len(lost)), "the job to go on")
    job.plug(host, True)
    _restart(job, rng, lost)


TRIALS = (respawn, wipeout, arrival, admission, stranger, restart, freeze, partition)
