"""Processes that start in milliseconds, for tests in which ranks come and go."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import time

import cloudpickle

from tests.processes import free_address

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["cloudpickle", "psutil", "pycollective", "pytest"])
LOST = "lost"


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def stop(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def _main(pickled, env, pipe):
    os.environ.update(env)
    try:
        outcome = pickle.loads(pickled)()
    except (Exception, SystemExit) as error:
        outcome = error
    pipe.send(outcome)


class Process:
    def __init__(self, function, env):
        self._pipe, theirs = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(
            target=_main, args=(cloudpickle.dumps(function), env, theirs)
        )
        self.process.start()
        theirs.close()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()

    def outcome(self):
        """What it returned or raised, or LOST."""
        assert self._pipe.poll(60), "it hangs"
        try:
            return self._pipe.recv()
        except EOFError:
            return LOST


class Crowd(contextlib.ExitStack):
    """Starts functions in processes, as a scheduler would, and kills those that are left."""

    def __init__(self, size):
        super().__init__()
        self.size, self.address = size, free_address()

    def start(self, function, rank=None, **env):
        """With no rank, it is a newcomer as `pycollective run --join` starts them."""
        env = {
            "PYCOLLECTIVE_ADDRESS": self.address,
            "PYCOLLECTIVE_SIZE": str(self.size),
            "PYCOLLECTIVE_RANK": str(rank or 0),
            "PYCOLLECTIVE_TOKEN": self.address,
            "_PYCOLLECTIVE_NEWCOMER": str(int(rank is None)),
            **{f"PYCOLLECTIVE_{name.upper()}": str(value) for name, value in env.items()},
        }
        self.callback((process := Process(function, env)).kill)
        return process

    def found(self, function, **env):
        return [self.start(function, rank, **env) for rank in range(self.size)]
