"""What the subcommands' arguments have in common."""

import argparse


class UsageError(Exception):
    """The command cannot do what was asked. It is shown without a traceback."""


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)
