"""Serves `pycollective status` at a launcher that has started its ranks through ssh."""

import contextlib
import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from pycollective._bootstrap import network
from pycollective._diagnostics import finding, survey
from pycollective._launch.host import EventLoop
from pycollective._launch.remote import RemoteHost

HOSTS_ASKED = 3  # any one can answer for the job, but some may be out of reach


def serve(loop: EventLoop, remote: Sequence[RemoteHost]) -> None:
    def accept(client: socket.socket) -> None:
        hosts = [host for host in remote if not host.ended][:HOSTS_ASKED]
        if not hosts or survey.peer_user(client) != os.geteuid():
            return client.close()
        client.settimeout(1)

        def reply(answers: Any) -> None:
            hosts.pop()
            if answers or not hosts:
                with contextlib.suppress(OSError), client:
                    client.sendall(json.dumps(answers).encode())

        for host in hosts:
            host.survey(reply)

    loop.add_listener(network.listen_locally(finding.LAUNCHER)[0], accept)
