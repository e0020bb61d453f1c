"""The keywords that every way of starting takes, with their defaults from the environment."""

import contextlib
import math
import numbers
import os
from typing import Any, NamedTuple

import numpy as np

from pycollective._errors import enumerate_words

TRANSPORTS = ("auto", "shm", "tcp", "mpi")
_SWITCHES = {"1": True, "true": True, "0": False, "false": False}


class Settings(NamedTuple):
    transport: str
    timeout: float  # infinite for none
    join_timeout: float
    silence_timeout: float
    allow_pickle: bool
    report_after: float
    trace: str  # the path of its file, if there is to be one
    encrypt: bool
    gigabits: float  # this and the next describe the network, for the choice of algorithms
    latency: float


def _given(name: str, value: Any, is_default: bool) -> tuple[str, Any]:
    """Returns a setting's name and value: the environment's, if the keyword is at its default."""
    variable = f"PYCOLLECTIVE_{name.upper()}"
    if is_default and os.environ.get(variable, "").strip():
        return variable, os.environ[variable].strip()
    return name, value


class _Seconds(float):
    """A default that can be told from the same number passed on purpose."""


JOIN_TIMEOUT: float = _Seconds(300)
SILENCE_TIMEOUT: float = _Seconds(30)
REPORT_AFTER: float = _Seconds(60)


def _seconds(keyword: str, given: Any, default: float | None) -> float:
    name, value = _given(keyword, given, given is default)
    if value is None:
        return math.inf
    if name == keyword and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}.")
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{name}={value!r} must be a positive number of seconds.")
    return seconds


def _from_environment(setting: str, default: float, unit: str) -> float:
    name, value = _given(setting, default, True)
    with contextlib.suppress(ValueError):
        if name == setting or 0 < float(value) < math.inf:
            return float(value)
    raise ValueError(f"{name}={value!r} must be a positive number of {unit}.")


def _switch(keyword: str, given: Any) -> bool:
    """Reads a setting that is on by default. Nothing unclear may turn it off."""
    name, value = _given(keyword, given, given is True)
    if name == keyword:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if value.lower() not in _SWITCHES:
        raise ValueError(f"{name}={value!r} must be 1 for on, or 0 for off.")
    return _SWITCHES[value.lower()]


def resolve(
    transport: str = "auto",
    timeout: float | None = None,
    join_timeout: float = JOIN_TIMEOUT,
    silence_timeout: float = SILENCE_TIMEOUT,
    allow_pickle: bool = True,
    encrypt: bool = True,
) -> Settings:
    name, transport = _given("transport", transport, transport == "auto")
    if transport not in TRANSPORTS:
        raise ValueError(
            f"{name}={transport!r} is unknown. Use {enumerate_words(map(repr, TRANSPORTS))}."
        )
    trace = _given("trace", "", True)[1]
    return Settings(
        transport,
        _seconds("timeout", timeout, None),
        _seconds("join_timeout", join_timeout, JOIN_TIMEOUT),
        _seconds("silence_timeout", silence_timeout, SILENCE_TIMEOUT),
        bool(allow_pickle),
        _seconds("report_after", REPORT_AFTER, REPORT_AFTER),
        trace and os.path.abspath(os.path.expanduser(trace)),
        _switch("encrypt", encrypt),
        _from_environment("gigabits", 1, "gigabits a second"),
        _from_environment("latency", 0, "seconds"),
    )
