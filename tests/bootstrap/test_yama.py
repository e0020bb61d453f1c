"""Which process the ranks name to Yama. Only the last test needs a kernel that enforces it."""

import os
import sys

import pytest

from pycollective._bootstrap import yama
from tests.processes import CLI, launcher, run, script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Yama is Linux's")

NAME_IT = """
    import psutil
    from pycollective._bootstrap import yama
    comm = pc.init()
    pids = comm.allgather(os.getpid())
    found = psutil.Process(yama.launcher_of(pids))
    assert {child.pid for child in found.children(recursive=True)} >= set(pids)
    assert yama.launcher_of([*pids, found.ppid()]) is None
    os.write(1, f"{found.pid == psutil.Process().parent().ppid()}\\n".encode())
"""


@pytest.mark.parametrize("name", ["run", "mpirun"])
def test_the_launcher_is_found_above_a_wrapper(tmp_path, name):
    start = launcher(name, 2)[: -1 if name == "mpirun" else None]
    wrapper = ["sh", "-c", '"$@"; exit', "sh", sys.executable]
    assert run([*start, *wrapper, script(tmp_path, NAME_IT)]).stdout == "True\n" * 2


def test_ranks_that_no_launcher_started_let_nobody_in(monkeypatch, caplog):
    monkeypatch.setattr(yama, "scope", lambda: 1)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}.items():
        monkeypatch.setenv(name, value)
    assert yama.launcher_of([os.getpid()]) is None
    with caplog.at_level("INFO", "pycollective"):
        yama.admit(0, [os.getpid()] * 2)
    assert "no one launcher started this host's ranks" in caplog.text


@pytest.mark.heavy
def test_info_says_when_large_copies_fall_back():
    code = """if True:
        from tests.comm.test_resources import deny_cross_memory
        from pycollective._cli import info
        deny_cross_memory()
        print(info._try_transport("shm", []))
    """
    assert "in two copies: process_vm_readv fails" in run([sys.executable, "-c", code]).stdout


@pytest.mark.skipif(yama.scope() != 1, reason="it needs Yama's ptrace_scope to be 1")
def test_ranks_read_each_other_under_yama():
    unprivileged = [] if os.geteuid() else ["setpriv", "--bounding-set=-sys_ptrace"]
    assert "straight between the ranks' arrays" in run([*unprivileged, *CLI, "info"]).stdout
