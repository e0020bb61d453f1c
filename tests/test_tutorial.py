"""The tutorial's commands, run on its scripts, print what the tutorial shows."""

import re
import shlex
import sys
import sysconfig

import numpy as np
import pytest

from tests.launch import test_hosts
from tests.processes import ROOT, run, started

machines, over_ssh = test_hosts.machines, test_hosts.over_ssh

PAGE = (ROOT / "docs" / "tutorial.md").read_text()


def sessions(heading):
    """Returns the commands and the output of each console block under a heading."""
    section = PAGE.partition(f"## {heading}")[2].partition("\n##")[0]
    found = []
    for block in re.findall(r"^```console\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
        commands = re.findall(r"^\$ (.*)", block, re.MULTILINE)
        found.append((" && ".join(commands), re.sub(r"(?m)^\$ .*\n", "", block)))
    assert found
    return found


def shell(commands):
    """Returns a command that runs `commands` with this Python's programs first on the PATH."""
    return ["sh", "-c", f'PATH="$0:$PATH"; {commands}', sysconfig.get_path("scripts")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tutorial")
    for name, code in re.findall(r"as `(\w+\.py)`.*?^```python\n(.*?)^```", PAGE, re.M | re.S):
        (path / name).write_text(code)
    run([sys.executable, "make_data.py"], cwd=path)
    return path


def test_the_weights_shown_are_those_of_least_squares(folder):
    data = np.load(folder / "data.npy")
    weights = np.linalg.lstsq(data[:, :-1], data[:, -1], rcond=None)[0]
    assert set(re.findall(r"(?m)^weights: (.*)", PAGE)) == {str(weights.round(4))}


@pytest.mark.parametrize("step", ["1.", "2.", "3."])
def test_one_host(folder, step):
    for commands, output in sessions(step):
        assert run(shell(commands), cwd=folder).stdout == output


def test_the_mistake(folder):
    [(commands, output)] = sessions("4.")
    done = run(shell(commands), cwd=folder, check=False)
    assert done.returncode == 1 and " ".join(output.split()[1:-1]) in done.stderr


def test_two_hosts_over_ssh(folder, machines, over_ssh):
    [(command, output)] = sessions("5.")
    command = command.replace("node1", machines[1].address).replace("node2", machines[2].address)
    arguments = shlex.split(command.removeprefix("pycollective run"))
    assert run([*over_ssh, *arguments], cwd=folder).stdout == output


def test_two_hosts_without_ssh(folder, machines):
    node1, node2, _ = machines
    (on_node2, _), (on_node1, output) = sessions("Without ssh")

    def on(host, commands):
        return [*host.prefix, *shell(commands.replace("node1", node1.address))]

    with started(on(node2, on_node2), cwd=folder) as other:
        assert run(on(node1, on_node1), cwd=folder).stdout == output
        assert other.communicate(timeout=60) == ("", "") and other.returncode == 0
