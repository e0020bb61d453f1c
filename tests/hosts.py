"""Several hosts on one machine: network namespaces on a bridge, with no route out."""

import contextlib
import shutil
import subprocess
import uuid
from typing import NamedTuple

import pytest


class Host(NamedTuple):
    name: str
    address: str

    def partition(self, others=()):
        """Silently parts this host and `others` from the rest."""
        switch = Host(self.name.partition("-")[0], "")
        switch.ip("link add island up type bridge")
        for host in (self, *others):
            switch.ip(f"link set port{host.name.partition('-')[2]} master island")

    def reject(self, packets="tcp flags & rst == 0"):
        """Makes a firewall answer these packets from other hosts with resets."""
        if not (nft := shutil.which("nft", path="/usr/sbin:/usr/bin")):
            pytest.skip("it needs nftables")
        chain = f"type filter hook input priority 0; iifname eth0 {packets} reject with tcp reset;"
        rules = f"table inet firewall {{ chain input {{ {chain} }}; }}"
        subprocess.run([*self.prefix, nft, "-f", "-"], input=rules, text=True, check=True)

    @property
    def prefix(self):
        """Runs a command on this host."""
        return ["ip", "netns", "exec", self.name]

    def ip(self, arguments):
        subprocess.run(["ip", "-n", self.name, *arguments.split()], check=True, capture_output=True)


@contextlib.contextmanager
def network(count):
    stem = f"pc{uuid.uuid4().hex[:8]}"
    switch, hosts = Host(stem, ""), [Host(f"{stem}-{i}", f"10.77.0.{i + 1}") for i in range(count)]
    with contextlib.ExitStack() as stack:
        try:
            for host in (switch, *hosts):
                subprocess.run(["ip", "netns", "add", host.name], check=True, capture_output=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", host.name])
            switch.ip("link add switch up type bridge")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs Linux, iproute2 and root")
        for i, host in enumerate(hosts):
            switch.ip(f"link add port{i} up master switch type veth peer eth0 netns {host.name}")
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip(f"address add fd77::{i + 1}/64 dev eth0 nodad")
            host.ip("link set eth0 up")
            host.ip("link set lo up")
        yield hosts
