"""Runs a command with a parent-death signal, so that the kernel kills it if the launcher dies.

Its arguments are the launcher's pid and the command. It imports nothing of ours, to start quickly.
"""

import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != int(sys.argv[1]):
        sys.exit(1)
    try:
        os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.exit(f"pycollective: cannot run {sys.argv[2]}: {error.strerror}")
