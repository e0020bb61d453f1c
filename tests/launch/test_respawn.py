"""pycollective run with --respawn, --listen and --join."""

import contextlib
import json
import os
import re
import signal
import socket
import time

import psutil
import pytest

from tests.comm.crowd import until
from tests.launch import test_hosts
from tests.processes import CLI, ROOT, free_address, launcher, run, script, started

machines, over_ssh = test_hosts.machines, test_hosts.over_ssh

# It runs until the file `end` exists, and each rank notes its pid in a file named size.rank.
COUNT = """
    def work(comm, state):
        with open(f"draft{os.getpid()}", "w") as file:
            print(os.getpid(), file=file)
        os.rename(file.name, f"{comm.size}.{comm.rank}")
        while not comm.allreduce(os.path.exists("end"), "or"):
            state.step += 1
            state.total += comm.allreduce(state.step * sum(range(12)[comm.shard(12)]))
            state.commit()
            time.sleep(0.005)
        assert state.total == 33 * state.step * (state.step + 1)
        return f"{comm.size} ranks, from {state.origin}"

    print(pc.elastic(work, {"step": 0, "total": 0, "origin": os.getpid()}))
"""
TOKEN = {"PYCOLLECTIVE_TOKEN": "t"}


def members(folder, size):
    """Waits until the job runs at that size, and returns the pids of its ranks."""
    paths = [folder / f"{size}.{rank}" for rank in range(size)]
    until(lambda: all(path.exists() for path in paths))
    pids = [int(path.read_text()) for path in paths]
    for path in folder.glob("[0-9]*"):
        path.unlink()
    return pids


def finish(folder, *launchers):
    (folder / "end").touch()
    return [(*one.communicate(timeout=60), one.returncode) for one in launchers]


def test_a_job_outlives_all_its_processes(tmp_path):
    command = [*launcher("run", 2), "--respawn", "2", "--trace", "trace", script(tmp_path, COUNT)]

    def kill(pid, number):
        """A killed rank loses the events that it has yet to write."""
        until(lambda: re.search(rf'"ph":"X".*"pid":{number}\b', (tmp_path / "trace").read_text()))
        os.kill(pid, signal.SIGKILL)

    with started(command, cwd=tmp_path) as job:
        first = members(tmp_path, 2)
        kill(first[0], 0)
        second = members(tmp_path, 2)
        kill(second[0], 1)
        third = members(tmp_path, 2)
        assert second[0] == first[1] and not set(first) & set(third)
        kill(third[0], 2)  # once too often
        members(tmp_path, 1)
        [(output, errors, status)] = finish(tmp_path, job)
    assert (output, status) == (f"1 ranks, from {first[0]}\n", 0)
    assert "rank 1 was killed by signal 9 (Killed). Replacing it (2 of 2)." in errors
    trace = json.loads(run([*CLI, "trace", tmp_path / "trace", "--json"]).stdout)
    assert sorted(row["rank"] for row in trace["ranks"]) == [0, 1, 2, 3]


@pytest.mark.heavy
def test_a_stopped_rank_is_killed_and_replaced(tmp_path):
    command = [*launcher("run", 3), "--respawn", "1", script(tmp_path, COUNT)]
    with started(command, {"PYCOLLECTIVE_SILENCE_TIMEOUT": "1"}, cwd=tmp_path) as job:
        first = members(tmp_path, 3)
        os.kill(first[0], signal.SIGSTOP)
        assert members(tmp_path, 3)[:2] == first[1:] and not psutil.pid_exists(first[0])
        [(output, _, status)] = finish(tmp_path, job)
    assert (output, status) == (f"3 ranks, from {first[0]}\n" * 3, 0)


def test_a_job_that_loses_every_member_does_not_start_again(tmp_path):
    command = [*launcher("run", 2), "--respawn", "9", script(tmp_path, COUNT)]
    with started(command, cwd=tmp_path) as job:
        for pid in members(tmp_path, 2):
            os.kill(pid, signal.SIGKILL)
        output, _ = job.communicate(timeout=60)
    assert (output, job.returncode) == ("", 137) and not list(tmp_path.glob("2.*"))


def test_a_job_that_finishes_ends_its_newcomers(tmp_path):
    program = """
        if os.path.exists("lost"):
            open("replaced", "w").close()
            time.sleep(100)

        def work(comm, state):
            if comm.rank == 1:
                open("lost", "w").close()
                os._exit(3)
            comm.barrier()
            while not os.path.exists("replaced"):
                time.sleep(0.01)

        pc.elastic(work, {})
        sys.exit(7)
    """
    command = [*launcher("run", 2), "--respawn", "9", script(tmp_path, program)]
    done = run(command, cwd=tmp_path, check=False)
    assert done.returncode == 7 and done.stderr.count("Replacing it") == 1, done.stderr


@pytest.mark.heavy
def test_only_a_kill_is_replaced_before_the_job_has_begun(tmp_path):
    program = """
        if os.environ["PYCOLLECTIVE_RANK"] == "0" and not os.path.exists("lost"):
            open("lost", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        print(pc.elastic(lambda comm, state: comm.size, {}))
    """
    command = [*launcher("run", 2), "--respawn", "9"]
    assert run([*command, script(tmp_path, program)], cwd=tmp_path).stdout == "2\n2\n"
    done = run([*command, "python", "-c", "1 / 0"], check=False)
    assert done.returncode == 1 and "Replacing" not in done.stderr


@pytest.mark.heavy
def test_a_step_may_outlast_the_grace_period(tmp_path):
    program = """
        def work(comm, state):
            if comm.size == 2:
                os._exit(1) if comm.rank else time.sleep(6)
            return comm.allreduce(1)

        print(pc.elastic(work, {}))
    """
    assert run([*launcher("run", 2), script(tmp_path, program)]).stdout == "1\n"


@pytest.mark.heavy
def test_two_launchers(tmp_path):
    """Each replaces its own rank, while only the other's holds the state."""
    address, path = free_address(), script(tmp_path, COUNT)
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(
                started(
                    [*launcher("run", 1), option, address, "--respawn", "1", path],
                    TOKEN,
                    cwd=tmp_path,
                )
            )
            for option in ("--join", "--listen")
        ]
        first = members(tmp_path, 2)
        for pid in first:
            os.kill(pid, signal.SIGKILL)
            members(tmp_path, 2)
        ends = finish(tmp_path, *jobs)
    assert [(output, status) for output, _, status in ends] == [
        (f"2 ranks, from {first[0]}\n", 0)
    ] * 2


def test_options_that_cannot_work(tmp_path):
    def fails(*options, env=TOKEN):
        done = run([*launcher("run", 1), *options, script(tmp_path, COUNT)], env, check=False)
        assert done.returncode and "Replacing" not in done.stderr
        return done.stderr

    assert "--listen: 'node1' is not an address" in fails("--listen", "node1")
    assert "--respawn must be 0 or more" in fails("--respawn", "-1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "error: Rank 0 cannot listen" in fails("--listen", address)
    env = TOKEN | {"PYCOLLECTIVE_JOIN_TIMEOUT": "0.1"}
    assert "had not admitted this process" in fails("--join", address, "--respawn", "9", env=env)


def test_the_manual(tmp_path):
    """tests/test_examples.py runs the page as a whole, under mpirun, where a job cannot grow."""
    page = (ROOT / "docs" / "elastic.md").read_text()
    training, by_hand = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (tmp_path / "page.py").write_text(
        f"""{training}{by_hand}
import os
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor() as pool:
    comm = pc.init()
    if comm.rank == 0:
        joined = pool.submit(newcomer, comm.address, os.environ["PYCOLLECTIVE_TOKEN"])
    print(member(comm), *([joined.result()] if comm.rank == 0 else []))
"""
    )
    output = run([*launcher("run", 2), "--respawn", "1", tmp_path / "page.py"]).stdout
    assert sorted(output.splitlines()) == ["go", "go go"]


@pytest.mark.heavy
def test_hosts_that_come_and_go(machines, tmp_path):
    """The job grows from one host to three, loses the first to a partition, and grows again."""
    a, b, c = machines
    path, env = script(tmp_path, COUNT), TOKEN | {"PYCOLLECTIVE_SILENCE_TIMEOUT": "1.5"}
    with contextlib.ExitStack() as stack:

        def start(machine, size, *options):
            command = [*machine.prefix, *CLI, "run", "-n", size, *options, path]
            return stack.enter_context(started(command, env, cwd=tmp_path))

        founder = start(a, 2, "--listen", "0.0.0.0:29400")
        origin = members(tmp_path, 2)[0]
        second = start(b, 2, "--join", f"{a.address}:29400")
        members(tmp_path, 4)
        third = start(c, 1, "--join", f"{a.address}:29400", "--respawn", 1)
        last = members(tmp_path, 5)[-1]
        a.partition()
        output, errors = founder.communicate(timeout=60)
        assert founder.returncode == 1 and not output and "so it must stop" in errors
        members(tmp_path, 3)
        os.kill(last, signal.SIGKILL)
        members(tmp_path, 3)
        ends = finish(tmp_path, second, third)
    result = f"3 ranks, from {origin}\n"
    assert [(output, status) for output, _, status in ends] == [(result * 2, 0), (result, 0)]


@pytest.mark.heavy
def test_a_launcher_that_is_started_again_rejoins(machines, tmp_path):
    a, b, _ = machines
    path, address = script(tmp_path, COUNT), f"{a.address}:29400"
    with contextlib.ExitStack() as stack:

        def start(machine, size, option):
            command = [*machine.prefix, *CLI, "run", "-n", size, option, address, path]
            return stack.enter_context(started(command, TOKEN, cwd=tmp_path))

        first, other = start(a, 1, "--listen"), start(b, 2, "--join")
        origin = members(tmp_path, 3)[0]
        first.kill()
        members(tmp_path, 2)
        again = start(a, 2, "--listen")
        members(tmp_path, 4)
        ends = finish(tmp_path, other, again)
    assert ends == [(f"4 ranks, from {origin}\n" * 2, "", 0)] * 2


@pytest.mark.heavy
def test_over_ssh_a_lost_host_is_made_up_for_on_the_others(over_ssh, machines, tmp_path):
    names = f"{machines[1].address},{machines[2].address},localhost"
    options = ["--hosts", names, "--listen", f"{machines[1].address}:29400", "--respawn", "2"]
    with started([*over_ssh, *options, script(tmp_path, COUNT)], TOKEN, cwd=tmp_path) as job:
        first = members(tmp_path, 3)
        os.kill(first[1], signal.SIGKILL)
        assert members(tmp_path, 3)[:2] == [first[0], first[2]]
        time.sleep(0.1)
        psutil.Process(first[0]).parent().kill()  # the agent, and with it rank 0
        members(tmp_path, 3)
        [(output, errors, status)] = finish(tmp_path, job)
    assert (output, status) == (f"3 ranks, from {first[0]}\n" * 3, 0), errors
