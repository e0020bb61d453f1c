"""Run a Python script on several ranks."""

import argparse
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pycollective._bootstrap import cores
from pycollective._bootstrap.network import parse_address
from pycollective._cli.arguments import UsageError, positive
from pycollective._errors import CollectiveError
from pycollective._launch import allocation, cluster
from pycollective._launch.supervisor import Growth, Supervisor

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", type=positive, help="ranks in all (default: the usable cores, or the hosts' slots)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", help="hosts to reach by ssh, as a,b or a:4,b:2")
    where.add_argument("--hostfile", type=Path, help="a file with a host on each line")
    add("--ssh", default="ssh", metavar="COMMAND", help="what to run as ssh, such as 'ssh -p 2222'")
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME",
        help="pass this variable to other hosts",
    )
    add(
        "--max-restarts",
        type=int,
        default=0,
        metavar="K",
        help="start a failed job again, K times at most",
    )
    add("--respawn", type=int, default=0, metavar="K", help="replace a lost rank, K times at most")
    growing = parser.add_mutually_exclusive_group()
    growing.add_argument("--listen", metavar="HOST:PORT", help="take newcomers at this address")
    growing.add_argument(
        "--join", metavar="HOST:PORT", help="add the ranks to the job that is there"
    )
    add("--trace", metavar="FILE", help="record every call in this file, on rank 0's host")
    add("--prefix", action="store_true", help="start each line with its rank")
    add("-m", action="store_true", help="the script is a module, as for python -m")
    add("script", nargs=argparse.REMAINDER, help="a script or a command, and its arguments")


def _host_entries(args: argparse.Namespace) -> list[str]:
    if args.hostfile is None:
        return [entry for entry in args.hosts.split(",") if entry.strip()]
    from pycollective.train._base.encoding import wide_encoding

    try:
        data = args.hostfile.read_bytes()
        text = data.decode(wide_encoding(data) or "utf-8-sig", "replace")
    except OSError as error:
        raise UsageError(f"cannot read {args.hostfile}: {error}") from None
    return [entry for line in text.splitlines() if (entry := line.partition("#")[0].strip())]


def _command(words: list[str]) -> list[str]:
    """Returns what each rank runs: a script with this Python, or a program as mpirun would."""
    name = words[0]
    if name in ("python", "python3") and not os.path.isfile(name):
        return [sys.executable, *words[1:]]
    program = shutil.which(name)
    if os.path.exists(name) and not (program == name and _runs_by_itself(name)):
        return [sys.executable, "--", *words]
    if program is None:
        raise UsageError(f"there is no file or program {name!r}.")
    return [program, *words[1:]]


def _runs_by_itself(path: str) -> bool:
    """Whether an executable file is a compiled program, or a script not for Python."""
    with open(path, "rb") as file:
        line = file.readline(256)
    return b"python" not in line if line.startswith(b"#!") else b"\0" in line


def _growth(args: argparse.Namespace) -> Growth:
    if args.respawn < 0:
        raise UsageError("--respawn must be 0 or more.")
    for option, address in (("--listen", args.listen), ("--join", args.join)):
        try:
            if address is not None:
                parse_address(address)
        except ValueError as error:
            raise UsageError(f"{option}: {error}") from None
    return Growth(args.respawn, args.listen or "", args.join or "")


def main(args: argparse.Namespace) -> int:
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if args.trace is not None:
        if not args.trace.strip() or args.trace.endswith(".py"):
            raise UsageError("--trace needs a file to write, as in: --trace trace.json train.py")
        os.environ["PYCOLLECTIVE_TRACE"] = os.path.abspath(args.trace)
    if not script:
        raise UsageError("name a script, as in: pycollective run -n 4 train.py")
    if args.max_restarts < 0:
        raise UsageError("--max-restarts must be 0 or more.")
    growth = _growth(args)
    if unset := [name for name in args.env if name not in os.environ]:
        raise UsageError(f"--env {unset[0]}: that variable is not set here.")
    command = [sys.executable, "-m", *script] if args.m else _command(script)
    named = args.hosts is not None or args.hostfile is not None
    entries = _host_entries(args) if named else allocation.hosts(args.n)
    ssh, env = shlex.split(args.ssh) if named else [], {name: os.environ[name] for name in args.env}
    try:
        if not named and not entries:
            size = args.n or cores.usable()
            return _launch_here(size, command, args.prefix, args.max_restarts, growth)
        places = cluster.place(entries, args.n)
        needs_ssh = named and any(not cluster.is_here(one.host) for one in places)
        if needs_ssh and not (ssh and shutil.which(ssh[0])):
            raise UsageError(f"other hosts are reached by {args.ssh!r}, which is not installed.")
        return _supervise(
            places[-1].ranks.stop,
            lambda supervisor: cluster.start(supervisor, places, command, ssh, env),
            args.prefix,
            args.max_restarts,
            growth,
        )
    except (cluster.ClusterError, CollectiveError) as error:
        raise UsageError(error) from None


def launch(size: int, arguments: Sequence[str]) -> int:
    """Runs python with the arguments on every rank, here, and returns the job's exit status."""
    return _launch_here(
        size, [sys.executable, *arguments], prefix=False, restarts=0, growth=Growth()
    )


def _launch_here(
    size: int, command: Sequence[str], prefix: bool, restarts: int, growth: Growth
) -> int:
    def start(supervisor: Supervisor) -> None:
        supervisor.start_here(lambda rank: (command, ()), stdin=True)

    return _supervise(size, start, prefix, restarts, growth)


def _supervise(
    size: int, start: Callable[[Supervisor], None], prefix: bool, restarts: int, growth: Growth
) -> int:
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        if number in ENDING_SIGNALS:
            if not started:
                sys.exit(128 + number)
            received.append(number)
            supervisor.interrupt()
        supervisor.signal(signal.SIGKILL if len(received) > 1 else number)

    for attempt in range(restarts + 1):
        started = False
        with Supervisor(size, prefix, growth) as supervisor:
            for number in (*ENDING_SIGNALS, *OTHER_SIGNALS):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, forward)
            supervisor.env["PYCOLLECTIVE_RESTARTS"] = str(attempt)
            start(supervisor)
            started = True
            failed = supervisor.wait()
        for rank in supervisor.ranks:
            if rank.excluded and rank.status != 0:
                print(f"pycollective: the job went on without rank {rank.number}.", file=sys.stderr)
        if failed is None:
            return 0
        if received:
            return 128 + received[0]
        again = f" Starting again ({attempt + 1} of {restarts})." * (attempt < restarts)
        lost = ""
        if growth.respawn and supervisor.has_lost_state:
            lost = " No rank is left that holds the job's state."
        text = f"pycollective: rank {failed.number} {failed.exit_reason}.{lost}{again}"
        print(text, file=sys.stderr)
        status = failed.status or 1
    return 128 - status if status < 0 else status
