"""Jobs as containers run them: behind address translation, and with no home folder to write."""

import contextlib
import importlib.util
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import pycollective as pc
from pycollective._bootstrap import launchers
from pycollective._bootstrap.token import default_token
from tests import hosts
from tests.processes import script, started

REPORT = """
    comm = pc.init(join_timeout=60)
    print(comm.allreduce(np.ones(100_000))[-1], comm.transport)
"""


def outputs(tmp_path, ranks):
    """Runs a job that has torch's variables. Each rank is a command's prefix and its own ones."""
    command = [sys.executable, script(tmp_path, REPORT)]
    shared = {"WORLD_SIZE": str(len(ranks)), "MASTER_PORT": str(os.getpid())}
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started([*prefix, *command], {**shared, **env, "RANK": str(rank)}))
            for rank, (prefix, env) in enumerate(ranks)
        ]
        return ["".join(process.communicate(timeout=90)) for process in processes]


def test_localhost_on_the_first_host(tmp_path):
    with hosts.network(2) as (a, b):
        places = [(a, "localhost"), (a, "localhost"), (b, a.address)]
        ranks = [(on.prefix, {"MASTER_ADDR": at, "PYCOLLECTIVE_TOKEN": "t"}) for on, at in places]
        assert outputs(tmp_path, ranks) == ["3.0 shm+tcp\n"] * 3


@pytest.mark.heavy
def test_torchrun_with_localhost_on_the_first_host(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("it needs PyTorch")
    program = """
    from pycollective._bootstrap import yama
    assert yama.launcher_of([os.getpid()]) == os.getppid()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    path, env = script(tmp_path, program + REPORT), {"PYCOLLECTIVE_TOKEN": "t"}
    with hosts.network(2) as (a, b), contextlib.ExitStack() as stack:
        commands = [
            [*host.prefix, *torchrun, f"--node-rank={i}", f"--master-addr={address}", path]
            for i, (host, address) in enumerate([(a, "localhost"), (b, a.address)])
        ]
        agents = [stack.enter_context(started(command, env)) for command in commands]
        assert [agent.communicate(timeout=120)[0] for agent in agents] == ["2.0 tcp\n"] * 2


@pytest.mark.parametrize("own_port", [False, True], ids=["every port", "one port"])
def test_an_address_that_is_translated(tmp_path, own_port):
    """As for a Service: rank 0 does not have the address, and each client's host rewrites it."""
    if not (nft := shutil.which("nft", path="/usr/sbin:/usr/bin")):
        pytest.skip("it needs nftables")
    env = {"MASTER_ADDR": "10.77.0.99", "LOCAL_WORLD_SIZE": "1", "PYCOLLECTIVE_TOKEN": "t"}
    env |= {"PYCOLLECTIVE_ADDRESS": "10.77.0.99:29400"} if own_port else {}
    with hosts.network(2) as (a, b):
        rule = f"ip daddr 10.77.0.99 {'tcp dport 29400' * own_port} dnat to {a.address}"
        rules = f"table ip service {{ chain out {{ type nat hook output priority 0; {rule}; }}; }}"
        subprocess.run([*b.prefix, nft, "-f", "-"], input=rules, text=True, check=True)
        assert outputs(tmp_path, [(a.prefix, env), (b.prefix, env)]) == ["2.0 tcp\n"] * 2


@pytest.mark.parametrize(("local", "interface"), [("2", "127.0.0.1"), ("1", None)])
def test_torchrun_on_one_host_listens_on_loopback_only(monkeypatch, local, interface):
    env = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": local, "MASTER_ADDR": "10.77.0.1"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert launchers.detect().address.interface() == interface


@pytest.mark.parametrize("home", ["missing", "read-only"])
def test_one_host_with_no_home_to_write(tmp_path, home):
    env = {"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": "2", "PYCOLLECTIVE_TOKEN": ""}
    env |= {"HOME": str(tmp_path / home), "TMPDIR": str(tmp_path)}
    with contextlib.ExitStack() as stack:
        prefix = []
        if home == "read-only":  # modes would not stop root
            (tmp_path / home).mkdir()
            (host,) = stack.enter_context(hosts.network(1))
            prefix = [*host.prefix, "sh", "-c", 'mount -rt tmpfs none "$HOME" && exec "$@"', "sh"]
        assert outputs(tmp_path, [(prefix, env)] * 2) == ["2.0 shm\n"] * 2
    (path,) = tmp_path.glob("pycollective-token-*")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.fixture
def no_home(monkeypatch, tmp_path):
    def fail():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", fail)
    monkeypatch.delenv("PYCOLLECTIVE_TOKEN", raising=False)
    monkeypatch.setattr("pycollective._bootstrap.token.HOST_FOLDERS", ())
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"pycollective-token-{os.geteuid()}"


def test_a_user_with_no_home_at_all(no_home):
    assert default_token() == default_token() == no_home.read_text().strip()
    with pytest.raises(pc.CollectiveError, match="Set PYCOLLECTIVE_TOKEN"):
        default_token(spans_hosts=True)


def test_an_empty_token_file_is_refused(no_home):
    """The key would be made of the job's ids alone, which anybody can guess."""
    no_home.touch(0o600)
    with pytest.raises(pc.CollectiveError, match="is empty"):
        default_token()


@pytest.mark.parametrize("kind", ["link", "another user's"])
def test_a_token_file_that_is_not_our_own_is_not_used(no_home, kind):
    other = no_home.with_name("other")
    other.touch(0o600)
    if kind == "link":
        no_home.symlink_to(other)
    elif os.geteuid():
        pytest.skip("it needs root")
    else:
        os.chown(other.rename(no_home), 1, 1)
    with pytest.raises(pc.CollectiveError, match="Set PYCOLLECTIVE_TOKEN"):
        default_token()
