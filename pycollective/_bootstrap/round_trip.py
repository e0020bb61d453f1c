"""Measures how far away another host is."""

import socket
import time

from pycollective._schedules.selection import LONG_ROUND_TRIP

TRIES = 3
PATIENCE = 1  # seconds


def measure(address: tuple[str, int]) -> float:
    """Returns the seconds of a round trip to a listener, or 0 if it is near or does not answer.

    The other host's kernel answers a connection, so a rank that is busy does not seem far away."""
    least = float(PATIENCE)
    for _ in range(TRIES):
        start = time.perf_counter()
        try:
            socket.create_connection(address, PATIENCE).close()
        except OSError:  # the first real connection will say what is wrong
            return 0
        if (least := min(least, time.perf_counter() - start)) < LONG_ROUND_TRIP:
            return 0
    return least
