"""Simulates hosts on a 1 Gbit network: namespaces on a bridge, rate-limited in both directions."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import hosts

SHAPER = "rate 1gbit burst 256k"
WHOLE_BYTES = 80_000_000
BYTES_A_SECOND = 119.6e6  # what TCP carries at 1 Gbit, after its headers
MOST_ENCRYPTING_HOSTS = 4  # all share this machine's cores, where real hosts would have their own


@contextlib.contextmanager
def network(count, shaper=SHAPER):
    if os.geteuid():
        sys.exit("The network benchmarks make network namespaces, which needs root and iproute2.")
    with hosts.network(count) as machines:
        switch = machines[0].name.partition("-")[0]
        for index, host in enumerate(machines):
            for namespace, device in ((host.name, "eth0"), (switch, f"port{index}")):
                command = f"tc -n {namespace} qdisc add dev {device} root tbf {shaper} latency 20ms"
                subprocess.run(command.split(), check=True)
        yield machines


def run(placement, arguments, encrypt=None, **settings):
    """Runs a script with a rank on each host of `placement`, and returns rank 0's lines of JSON.

    By default it encrypts on up to MOST_ENCRYPTING_HOSTS.
    """
    if encrypt is None:
        encrypt = len(set(placement)) <= MOST_ENCRYPTING_HOSTS
    env = {
        **os.environ,
        "PYCOLLECTIVE_ADDRESS": f"{placement[0].address}:29400",
        "PYCOLLECTIVE_SIZE": str(len(placement)),
        "PYCOLLECTIVE_TOKEN": "bench",
        "PYCOLLECTIVE_ENCRYPT": str(int(encrypt)),
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
        **settings,
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(placement):
            command = [*host.prefix, sys.executable, *map(str, arguments)]
            own = {**env, "PYCOLLECTIVE_RANK": str(rank)}
            ranks.append(
                stack.enter_context(subprocess.Popen(command, env=own, stdout=subprocess.PIPE))
            )
            stack.callback(ranks[-1].kill)
        rows = [json.loads(line) for line in ranks[0].stdout]
        if any(process.wait() for process in ranks):
            sys.exit("A rank failed.")
    return rows


def race(placement, peer, kinds, sizes=(WHOLE_BYTES,), rounds=3, encrypt=None):
    """Returns the rows of cells.py, which checks that no rank uses shared memory by mistake."""
    transport = "tcp" if len(set(placement)) == len(placement) else "shm+tcp"
    print(f"{len(placement)} ranks, {transport}: {', '.join(kinds)}", file=sys.stderr)
    cells = [f"{kind}:{size}" for kind in kinds for size in sizes]
    arguments = [Path(__file__).with_name("cells.py"), peer or "none", "auto", *cells]
    return run(placement, arguments, encrypt, BENCH_TRANSPORT=transport, BENCH_ROUNDS=str(rounds))


def floor(collective, hosts, size=WHOLE_BYTES):
    """Returns the least possible time of a collective: the seconds that its busiest link needs."""
    others = (hosts - 1) / hosts
    share = {"allreduce": 2 * others, "broadcast": 1, "reduce": 1}.get(collective, others)
    return share * size / BYTES_A_SECOND
