"""Joins the ranks through the key-value store that torch passes to a backend.

The store may hold the keys of an earlier group of the same name, after a restart or a second
init_process_group. So each rank writes a fresh nonce, rank 0 replies to it with a fresh session
id, and all other keys start with that id.
"""

import contextlib
import itertools
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any

import msgpack

from pycollective._bootstrap import network
from pycollective._bootstrap.settings import resolve
from pycollective._bootstrap.token import key_of
from pycollective._comm import assembly
from pycollective._comm.communicator import Communicator
from pycollective._core import Endpoint
from pycollective._core.polling import ticks
from pycollective._errors import CollectiveTimeout, PeerError, name_ranks


class _StoreBootstrap:
    """A bootstrap over torch's store.

    It polls, since the store's own waits cannot be interrupted and do not say which rank is late.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._rounds = itertools.count()
        self.session = self._join_session() if rank else self._create_session()

    def _ticks(self) -> Iterator[None]:
        return ticks(time.monotonic() + self._timeout)

    def _timeout_error(self, ranks: list[int]) -> CollectiveTimeout:
        return CollectiveTimeout(
            f"{name_ranks(ranks)} had not joined the process group after {self._timeout:g} s.",
            ranks,
        )

    def _create_session(self) -> str:
        store, session, missing = self._store, secrets.token_hex(32), list(range(1, self._size))
        for _ in self._ticks():
            missing = [rank for rank in missing if not store.check([f"{session}/here/{rank}"])]
            if not missing:
                return session
            for rank in missing:
                if store.check([f"nonce/{rank}"]):
                    store.set(f"session/{store.get(f'nonce/{rank}').decode()}", session)
        store.set(f"{session}/failure", msgpack.packb([0, str(self._timeout_error(missing))]))
        raise self._timeout_error(missing)

    def _join_session(self) -> str:
        store, nonce = self._store, secrets.token_hex(16)
        store.set(f"nonce/{self._rank}", nonce)
        for _ in self._ticks():
            if store.check([f"session/{nonce}"]):
                session: str = store.get(f"session/{nonce}").decode()
                store.set(f"{session}/here/{self._rank}", "1")
                return session
        raise self._timeout_error([0])

    def exchange(self, info: Any) -> list[Any]:
        store, prefix = self._store, f"{self.session}/{next(self._rounds)}"
        keys = [f"{prefix}/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], msgpack.packb(info))
        for _ in self._ticks():
            if store.check(keys):
                return [msgpack.unpackb(info) for info in store.multi_get(keys)]
            if store.check([f"{self.session}/failure"]):
                rank, text = msgpack.unpackb(store.get(f"{self.session}/failure"))
                raise PeerError(f"rank {rank} failed while joining: {text}", [rank])
        raise self._timeout_error([rank for rank, key in enumerate(keys) if not store.check([key])])

    def addresses(self) -> list[str]:
        return network.own_addresses()

    def report_failure(self, error: BaseException) -> None:
        failure = msgpack.packb([self._rank, f"{type(error).__name__}: {error}"])
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            self._store.compare_set(f"{self.session}/failure", "", failure)


def join(store: Any, rank: int, size: int, timeout: float) -> Communicator:
    bootstrap = _StoreBootstrap(store, rank, size, timeout)
    try:
        settings = resolve(timeout=timeout, join_timeout=timeout, allow_pickle=False)
        if settings.transport == "mpi":
            raise ValueError(
                "PYCOLLECTIVE_TRANSPORT='mpi' cannot serve a process group, which MPI does not "
                "start. Use 'auto', 'shm' or 'tcp'."
            )
        key = key_of(bootstrap.session + os.environ.get("PYCOLLECTIVE_TOKEN", ""))
        endpoint = Endpoint(key, rank, size, settings.silence_timeout, settings.encrypt)
        comm = Communicator(assembly.assemble(endpoint, bootstrap, settings))
    except BaseException as error:
        bootstrap.report_failure(error)
        raise
    comm.barrier()  # the rank that serves the store may exit once the others are done with it
    return comm
