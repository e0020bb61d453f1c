"""Measure the collectives' latency and bandwidth."""

import argparse
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import pycollective as pc
from pycollective._bootstrap import launchers, pmi
from pycollective._bootstrap.settings import TRANSPORTS
from pycollective._cli import bench_report, mpirun, output, run
from pycollective._cli.arguments import UsageError, positive
from pycollective._cli.bench_cases import COLLECTIVES, measure
from pycollective._errors import enumerate_words
from pycollective._transports import mpi

DEFAULT_SIZES = "8,1K,32K,1M,16M,128M"


def _sizes(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"\s*([0-9]+)\s*([KMG]?)(?:i?B)?\s*", word, re.IGNORECASE)
        if not match or not int(match[1]):
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 8, 1K, 16M or 1G")
        sizes.append(int(match[1]) << 10 * " KMG".index(match[2].upper() or " "))
    return sizes


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("collectives", nargs="*", help=f"any of {', '.join(COLLECTIVES)} (default: all)")
    add("-n", type=positive, help="the number of ranks to start (default: 2)")
    add(
        "--sizes", type=_sizes, default=DEFAULT_SIZES, help="bytes of the whole array (%(default)s)"
    )
    add("--transport", choices=TRANSPORTS, default="auto")
    add("--algorithm", help="force one of pc.algorithms(collective)")
    add("--vs-mpi", action="store_true", help="measure mpi4py too, in the same run")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", metavar="FILE", type=Path, help="also draw the results, as PNG, SVG or PDF")


def _check(args: argparse.Namespace) -> None:
    args.collectives = [name.replace("-", "_") for name in args.collectives] or list(COLLECTIVES)
    for name in args.collectives:
        if name not in COLLECTIVES:
            raise UsageError(f"{name!r} is not a collective. Use {enumerate_words(COLLECTIVES)}.")
        if args.algorithm not in (None, *pc.algorithms(name)):
            names = enumerate_words(pc.algorithms(name))
            raise UsageError(f"{name} has no algorithm {args.algorithm!r}. Use {names}.")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 3 * max(args.sizes) * (args.n or 1) > memory:
        raise UsageError(f"the largest size needs more than this host's {memory >> 30} GiB.")
    if args.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise UsageError("--plot needs matplotlib: pip install matplotlib")
        if args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"--plot {args.plot} must end in .png, .svg or .pdf.")
        if not args.plot.parent.is_dir():
            raise UsageError(f"--plot {args.plot}: there is no folder {args.plot.parent}.")


def main(args: argparse.Namespace) -> int:
    _check(args)
    launch = launchers.detect()
    if launch is None:
        return _start_ranks(args)
    if args.vs_mpi and not launch.has_mpi:
        raise UsageError("--vs-mpi needs ranks that mpirun started.")
    if args.vs_mpi:
        pmi.prepare(launch, asked=True)
    comm = pc.init(transport=args.transport)
    if args.n not in (None, comm.size):
        raise UsageError(
            f"-n {args.n} contradicts the {comm.size} ranks that {launch.launcher} started."
        )
    return _measure_all(comm, args)


def _start_ranks(args: argparse.Namespace) -> int:
    arguments, size = ["-m", "pycollective", *args.words], args.n or 2
    transport = (
        os.environ.get("PYCOLLECTIVE_TRANSPORT") if args.transport == "auto" else args.transport
    )
    if not args.vs_mpi and transport != "mpi":
        return run.launch(size, arguments)
    if not (launcher := mpirun.find()):
        raise UsageError("there is no mpirun. pip install mpich brings one.")
    os.execv(launcher, [*mpirun.command(launcher, size), sys.executable, *arguments])


def _measure_all(comm: pc.Communicator, args: argparse.Namespace) -> int:
    report: dict[str, Any] = {"ranks": comm.size, "transport": comm.transport, "dtype": "float64"}
    if args.algorithm:
        report["algorithm"] = args.algorithm
    module = mpi.load() if args.vs_mpi else None
    if module:
        vendor, version = module.get_vendor()
        report["mpi"] = f"{vendor} {'.'.join(map(str, version))}"
    rows = report["results"] = []
    speaks = comm.rank == 0 and not args.json
    for name in args.collectives:
        if speaks:
            output.line(bench_report.heading(name, report))
        for size in args.sizes:
            rows.append(measure(comm, module, name, size, args.algorithm))
            if speaks:
                output.line(bench_report.line(rows[-1]))
    if comm.rank == 0 and args.json:
        output.line(json.dumps(report, indent=1))
    if comm.rank == 0 and args.plot:
        bench_report.plot(report, args.plot)
    return int(any(row["wrong"] for row in rows))
