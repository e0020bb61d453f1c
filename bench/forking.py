"""Starts Python commands by forking this interpreter, which has imported what they need.

Starting an interpreter and importing NumPy would be most of a fault trial's time. A forked
`pycollective run` is the real launcher, and forks its ranks in turn.
"""

import atexit
import ctypes
import encodings.idna  # noqa: F401 (every rank would import it, to resolve a name)
import functools
import gc
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

from pycollective import _cli
from pycollective._launch import host

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, CLONE_NEWNET = 1, 36, 0x40000000
LAUNCHER = ("-m", "pycollective", "run")
libc = ctypes.CDLL(None)


@functools.cache
def compiled(script):
    return compile(Path(script).read_text(), script, "exec")


def _interpret(words):
    """Does what `python WORDS` would, and returns the exit status."""
    status = 0
    try:
        if words[0] == "-m":
            host.subprocess = types.SimpleNamespace(**{**vars(subprocess), "Popen": _start_rank})
            sys.exit(_cli.main(words[2:]))
        sys.argv = words
        exec(compiled(words[0]), {"__name__": "__main__", "__file__": words[0]})
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return status


class Forked:
    """A child process that runs `python WORDS`, with the methods of a `subprocess.Popen`."""

    def __init__(self, words, env, stdout, stderr, pass_fds=(), namespace=None):
        sys.stdout.flush()
        self.pid, self.returncode = os.fork(), None
        if self.pid:
            return
        status = 1
        try:
            gc.freeze()  # the parent's objects must not close descriptors that we use anew
            atexit._clear()
            os.setsid()
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                signal.signal(number, signal.SIG_DFL)
            if namespace:
                handle = os.open(f"/run/netns/{namespace}", os.O_RDONLY)
                assert libc.setns(handle, CLONE_NEWNET) == 0
            for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
                os.dup2(source, target)
            kept = [2, *sorted(pass_fds), os.sysconf("SC_OPEN_MAX")]
            for below, above in itertools.pairwise(kept):
                os.closerange(below + 1, above)
            os.environ.clear()
            os.environ.update(env)
            tempfile.tempdir = None
            status = _interpret(list(words))
        finally:
            os._exit(status)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self):
        return self.poll(0)

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


def _start_rank(command, *, env, pass_fds, **_):
    (out, stdout), (err, stderr) = os.pipe(), os.pipe()
    process = Forked(command[command.index("--") + 1 :], env, stdout, stderr, pass_fds)
    os.close(stdout)
    os.close(stderr)
    process.stdout, process.stderr = os.fdopen(out, "rb"), os.fdopen(err, "rb")
    return process


def start(words, output, env=(), namespace=None, fresh=False):
    """Starts `python WORDS`, which writes to the file `output`. If `fresh`, it is not forked."""
    words, env = list(map(str, words)), {**os.environ, **dict(env)}
    with open(output, "ab") as file:
        if fresh:
            prefix = ["ip", "netns", "exec", namespace] if namespace else []
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            return subprocess.Popen([*prefix, sys.executable, *words], env=env, **streams)
        compiled(next(word for word in words if word.endswith(".py")))
        return Forked(words, env, file.fileno(), file.fileno(), namespace=namespace)


def adopt_orphans():
    """Makes this process the parent of its descendants that outlive theirs."""
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1)
