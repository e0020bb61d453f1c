"""A TCP proxy between the test's own hosts, which records what passes and may change a byte."""

import concurrent.futures
import contextlib
import ctypes
import shutil
import socket
import struct
import subprocess
import threading

import pytest

SO_ORIGINAL_DST = 80


def socket_on(host):
    """Makes a socket in a host's network namespace, on a thread that then ends."""

    def make():
        with open(f"/run/netns/{host.name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return socket.socket()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(make).result()


class Proxy(contextlib.AbstractContextManager):
    """`streams` has what has passed, one item for each direction of each connection.

    `change(data)` may alter a piece in place, and is not called again once it has returned True.
    """

    def __init__(self, change=lambda data: False):
        self.streams, self.has_changed = [], False
        self._change, self._lock = change, threading.Lock()
        self._sockets, self._threads = [], []

    def __exit__(self, *exception):
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(20)
        for one in self._sockets:
            one.close()

    def forward(self, host, address, destination):
        """Listens at an address of `host`, and returns the port.

        `destination(client)` gives the address to which that host then connects.
        """
        self._sockets.append(listener := socket_on(host))
        listener.bind((address, 0))
        listener.listen()
        self._start(self._accept, listener, host, destination)
        return listener.getsockname()[1]

    def intercept(self, host):
        """Takes every connection that comes to `host` from another."""

        def destination(client):
            original = client.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
            return host.address, struct.unpack_from("!2xH", original)[0]

        if not (nft := shutil.which("nft", path="/usr/sbin:/usr/bin")):
            pytest.skip("it needs nftables")
        port = self.forward(host, host.address, destination)
        rule = f"iifname eth0 ip protocol tcp redirect to :{port};"
        rules = f"table ip proxy {{ chain in {{ type nat hook prerouting priority 0; {rule} }}; }}"
        subprocess.run([*host.prefix, nft, "-f", "-"], input=rules, text=True, check=True)

    def _start(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self, listener, host, destination):
        with contextlib.suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket_on(host)
                if server.connect_ex(destination(client)):
                    client.close(), server.close()
                    continue
                for source, sink in ((client, server), (server, client)):
                    self._sockets.append(source)
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._start(self._copy, source, sink)

    def _copy(self, source, sink):
        self.streams.append(stream := bytearray())
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                stream += data
                with self._lock:
                    self.has_changed = self.has_changed or self._change(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
