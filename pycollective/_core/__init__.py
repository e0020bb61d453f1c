"""The bottom layer: the compiled core (csrc/core), and what it shares with the Python above it."""

from pycollective._core.compiled import *  # noqa: F403
