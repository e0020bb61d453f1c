"""Run as a script: `tether.py LAUNCHER_PID COMMAND...` becomes the command, which the kernel then
kills if the launcher dies, even by SIGKILL. It imports nothing of the package, to start quickly."""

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
