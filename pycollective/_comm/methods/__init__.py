"""The types and docstrings of the communicator's compiled methods.

The methods themselves are in csrc/core/communicator.pxi, where no editor or type checker can read
them. So each is declared here in Python, with its overloads and its docstring but no body. At
import, `compiled` puts the real method in the declaration's place, and a call runs no Python.
"""

import functools
from typing import TypeVar

from pycollective._core import BaseCommunicator

Class = TypeVar("Class", bound=type[BaseCommunicator])


def compiled(cls: Class) -> Class:
    """Replaces each declaration in a class by the compiled method, which gets its docstring."""
    for name, declaration in list(vars(cls).items()):
        if not name.startswith("_"):
            method = vars(BaseCommunicator)[name]
            if callable(declaration):  # a compiled property's docstring cannot be set
                functools.update_wrapper(method, declaration, ("__doc__", "__annotations__"))
            setattr(cls, name, method)
    return cls
