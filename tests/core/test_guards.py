"""Unauthenticated clients, and malformed frames from a peer that has the token."""

import concurrent.futures
import contextlib
import hmac
import random
import socket
import struct
import time
import types

import psutil
import pytest

import pycollective as pc
from pycollective._bootstrap.network import parse_address
from pycollective._bootstrap.token import key_of
from pycollective._comm import faults
from pycollective._core import Endpoint, Engine
from tests.processes import free_address

CHALLENGE_BYTES, CONTROL, ENCRYPTS, OPENS_PLAIN = 32, 1, 1, b"\xf0"


def connect_when_listening(address):
    deadline = time.monotonic() + 20
    while True:
        try:
            return socket.create_connection(address, timeout=20)
        except ConnectionRefusedError:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def read_to_end(connection):
    """Returns what the other end sends until it closes, or nothing if it resets."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
    with contextlib.suppress(ConnectionError):
        return connection.makefile("rb").read()
    return b""


def send_noise(address, stack, rng):
    for _ in range(200):
        stack.enter_context(connect_when_listening(address))  # and say nothing
    for data in [
        b"GET /healthz HTTP/1.1\r\n\r\n",
        *(rng.randbytes(rng.randrange(300)) for _ in range(200)),
    ]:
        with connect_when_listening(address) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(data)
            assert not read_to_end(connection)[CHALLENGE_BYTES:].strip(b"\0")


def test_unauthenticated_clients_neither_join_nor_stall_nor_stop_a_job():
    address, rng = free_address(), random.Random(0)

    def join(rank):
        return pc.connect(address, 2, rank, "token", transport="tcp", join_timeout=60)

    def work(comm):
        comm.send(comm.rank, 1 - comm.rank)
        return comm.allreduce(1), comm.recv(1 - comm.rank), comm.close()

    def listeners():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    others = listeners()
    with concurrent.futures.ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        first = pool.submit(join, 0)
        send_noise(parse_address(address), stack, rng)
        comms = [join(1), first.result()]
        assert len(listeners() - others) == 2
        for listener in listeners() - others:
            send_noise(listener, stack, rng)
        assert list(pool.map(work, comms)) == [(2, 0, None), (2, 1, None)]


@pytest.mark.parametrize(
    ("greeting", "text"),
    [
        (b"SSH-2.0-OpenSSH_9.2p1 Debian-2+deb12u3\r\n", "is not a pycollective job"),
        (b"pycollective" + struct.pack("I", 99) + bytes(16), "another version"),
        (
            b"pycollective" + struct.pack("HH", 3, ENCRYPTS) + bytes(16) + b"\1" * 32,
            "refused this rank's token",
        ),
    ],
)
def test_a_listener_must_prove_the_token_too(greeting, text):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        joining = pool.submit(pc.connect, f"127.0.0.1:{listener.getsockname()[1]}", 2, 1, "token")
        with listener.accept()[0] as connection:
            connection.sendall(greeting)
            with pytest.raises(pc.CollectiveError, match=text):
                joining.result(20)
            assert b"token" not in read_to_end(connection)


def authenticate(connection, key, job, callee=0):
    """Returns whether the listener has answered with its own proof."""
    connection.sendall(OPENS_PLAIN)
    message = (
        connection.recv(CHALLENGE_BYTES, socket.MSG_WAITALL)
        + struct.pack("QiiiI", job, CONTROL, 1, callee, ENCRYPTS)
        + bytes(16)
    )
    message += hmac.digest(key, message, "sha256")
    connection.sendall(message[CHALLENGE_BYTES:])
    return connection.recv(32, socket.MSG_WAITALL) == hmac.digest(key, message, "sha256")


def test_a_connection_that_was_meant_for_another_rank_is_refused():
    endpoint, listener = Endpoint(key_of("token"), 0, 3, 30), socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    endpoint.start(5, 1)
    endpoint.listen(listener)
    for callee in (2, 0):
        with connect_when_listening(address) as connection:
            assert authenticate(connection, key_of("token"), 5, callee) == (callee == 0)
    endpoint.release()


def test_malformed_control_frames():
    rng, key, answered = random.Random(0), key_of("token"), 0
    sizes = {2: 40, 3: 24 + 256 * 256, 4: 2592}  # of a status, a history and a fault
    for _ in range(150):
        endpoint = Endpoint(key, 0, 2, 30)
        endpoint.start(5, 1)
        engine = Engine(endpoint, 9, [0, 1], 0, 1, 60, 0)
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        endpoint.listen(listener)
        with connect_when_listening(address) as connection, contextlib.suppress(ConnectionError):
            assert authenticate(connection, key, 5)
            for _ in range(10):
                kind = rng.randrange(8)
                size = rng.choice([sizes.get(kind, 0)] * 30 + [8, 16, 64, 3, 1 << 31])
                small = bytes(rng.choices(b"\0\0\0\0\0\0\1\2\xff", k=min(size, 3000)))
                payload = (struct.pack("i", 1) + rng.choice([small, rng.randbytes(3000)])).ljust(
                    70_000
                )[:size]
                connection.sendall(
                    struct.pack("IIQ", kind, size, rng.choice([9, 9, 9, 1])) + payload
                )
            answered += bool(read_to_end(connection))
        if engine.failed:
            engine.callbacks = types.SimpleNamespace(explain=faults.explain)
            with pytest.raises(pc.CollectiveError):
                engine.raise_fault()
        engine.closed = True
        engine.release()
        endpoint.release()
    assert answered > 20
