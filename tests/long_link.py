"""Two hosts on a link with a delay: a pair of TUN devices, and a process that holds each packet."""

import collections
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
import uuid

import pytest

from tests import hosts

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
MTU = 9000


def _open_device(name):
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return fd


def _carry(delay, bytes_a_second, ends):
    """A packet waits its turn on the wire, or is dropped if that is over 100 ms away."""
    queues, free = {end: collections.deque() for end in ends}, dict.fromkeys(ends, 0.0)
    while True:
        due = [max(queue[0][0] - time.monotonic(), 0) for queue in queues.values() if queue]
        for end in select.select(ends, [], [], min(due, default=None))[0]:
            with contextlib.suppress(BlockingIOError):
                while packet := os.read(end, MTU):
                    if free[end] < (now := time.monotonic()) + 0.1:
                        free[end] = max(free[end], now) + len(packet) / bytes_a_second
                        queues[end].append((free[end] + delay, packet))
        for end, other in (ends, ends[::-1]):
            while queues[end] and queues[end][0][0] <= time.monotonic():
                os.write(other, queues[end].popleft()[1])


@contextlib.contextmanager
def network(delay, bytes_a_second):
    """Gives the two hosts. `delay` is in seconds, each way."""
    with hosts.network(2) as machines, contextlib.ExitStack() as stack:
        if not os.path.exists("/dev/net/tun"):
            pytest.skip("it needs TUN devices")
        ends = []
        for host in machines:
            ends.append(_open_device(name := f"pc{uuid.uuid4().hex[:8]}"))
            stack.callback(os.close, ends[-1])
            subprocess.run(["ip", "link", "set", name, "netns", host.name], check=True)
            host.ip("link delete eth0")
            host.ip(f"link set {name} name eth0 mtu {MTU} txqueuelen 2000 up")
            host.ip(f"address add {host.address}/24 dev eth0")
        command = [sys.executable, "-m", __name__, *map(str, [delay, bytes_a_second, *ends])]
        root = os.path.dirname(os.path.dirname(__file__))
        carrier = stack.enter_context(subprocess.Popen(command, pass_fds=ends, cwd=root))
        stack.callback(carrier.kill)
        yield machines


if __name__ == "__main__":
    _carry(float(sys.argv[1]), float(sys.argv[2]), [int(end) for end in sys.argv[3:]])
