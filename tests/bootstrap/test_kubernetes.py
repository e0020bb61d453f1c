"""The Kubernetes recipe, with a network namespace for each pod and a hosts file for the Service."""

import contextlib
import re
import sys
import time

import pytest

from tests import hosts
from tests.processes import ROOT, launcher, run, started
from tests.test_examples import blocks

PAGE = ROOT / "docs" / "systems" / "kubernetes.md"
VARIABLES = dict(re.findall(r'\{name: (\w+), value: "(.*)"\}', PAGE.read_text()))
# Holds the page's program at every 100th step, until a whole job has the next pod in it.
WAIT = """
        while state.step % 100 == 0 and state.step <= 400:
            pods = comm.allgather(int(os.environ["POD"]))
            if len(pods) == 4 and max(pods) >= 3 + state.step // 100:
                open(f"whole{max(pods)}", "w").close()
                break
            time.sleep(0.02)
            state.commit()
"""


def test_the_program(tmp_path):
    (tmp_path / "train.py").write_text(*blocks(PAGE))
    assert run([*launcher("run", 2), tmp_path / "train.py"]).stdout == "[1. 2. 3. 4. 5.]\n"


@pytest.mark.heavy
def test_every_pod_is_replaced_by_one_at_another_address(tmp_path):
    [program], names = blocks(PAGE), tmp_path / "hosts"
    held = program.replace("        state.w -=", WAIT + "        state.w -=")
    (tmp_path / "train.py").write_text(f"import os, time\n{held}")
    first = VARIABLES["PYCOLLECTIVE_ADDRESS"].partition(":")[0]
    with hosts.network(8) as machines, contextlib.ExitStack() as stack:

        def start(pod, index):
            if index == 0:
                names.write_text(f"127.0.0.1 localhost\n{machines[pod].address} {first}\n")
            mounted = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names]
            command = [*machines[pod].prefix, *mounted, sys.executable, "train.py"]
            env = {"PYCOLLECTIVE_RANK": str(index), "PYCOLLECTIVE_TOKEN": "t", "POD": str(pod)}
            return stack.enter_context(started(command, VARIABLES | env, cwd=tmp_path))

        pods = [start(index, index) for index in range(4)]
        for pod, index in enumerate((0, 2, 1, 3), 4):
            deadline = time.monotonic() + 60
            while not (tmp_path / f"whole{pod - 1}").exists():
                assert time.monotonic() < deadline
                assert not (ended := [p.communicate() for p in pods if p.poll() is not None]), ended
                time.sleep(0.02)
            pods[index].kill()
            pods[index].wait()
            if index == 0:
                names.write_text("127.0.0.1 localhost\n")
                time.sleep(0.3)  # in which its name does not resolve
            pods[index] = start(pod, index)
        outputs = [pod.communicate(timeout=60) for pod in pods]
        assert [pod.returncode for pod in pods] == [0] * 4, outputs
    assert "".join(out for out, _ in outputs) == "[1. 2. 3. 4. 5.]\n"
