"""The `pycollective` command. Each subcommand is a module with `configure` and `main`."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Sequence

from pycollective._cli import bench, info, output, predict, run, status, trace, train
from pycollective._cli.arguments import UsageError
from pycollective._version import VERSION

COMMANDS = {
    "run": run,
    "status": status,
    "trace": trace,
    "bench": bench,
    "train": train,
    "predict": predict,
    "info": info,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pycollective", description="Collective communication for Python."
    )
    parser.add_argument("--version", action="version", version=f"pycollective {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.configure(
            subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    words = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(words)
    args.words = words
    try:
        code: int = COMMANDS[args.command].main(args)
    except (UsageError, OSError) as error:
        with contextlib.suppress(OSError):
            output.write([])  # which drops what is left, if it cannot be written
        if isinstance(error, BrokenPipeError):  # as in `| head`
            return 128 + signal.SIGPIPE
        print(f"pycollective {args.command}: error: {error}", file=sys.stderr)
        return 2
    return code
