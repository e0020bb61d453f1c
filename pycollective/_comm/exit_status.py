"""The status that this process is exiting with, which Python does not tell atexit functions.

It is needed because a rank that leaves by sys.exit(3) must not wait for ranks that are computing.
The interpreter gets it by reading `code` from the SystemExit that has reached the top. That is the
only read which no Python frame makes, so a property in place of the attribute can record it.
"""

import functools
import gc
import sys
from typing import Any, NoReturn

from pycollective._core import type_modified

status = 0


@functools.cache
def watch() -> None:
    member = vars(SystemExit)["code"]

    def code(error: SystemExit) -> Any:
        global status
        value = member.__get__(error)
        if sys._getframe().f_back is None:
            status = value & 255 if isinstance(value, int) else int(value is not None)
        return value

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(code, member.__set__, member.__delete__, member.__doc__)
    type_modified(SystemExit)
    if sys.version_info < (3, 12):
        _make_exit_raise_an_instance()


def _make_exit_raise_an_instance() -> None:
    """Before Python 3.12, sys.exit can end the process without making a SystemExit at all."""
    original = sys.exit

    @functools.wraps(original)
    def exit(*arguments: Any) -> NoReturn:
        try:
            original(*arguments)
        except SystemExit:  # which makes one
            raise

    for module in list(sys.modules.values()):  # sys, and those with "from sys import exit"
        if type(module) is type(sys) and vars(module).get("exit") is original:
            vars(module)["exit"] = exit
