"""Jobs across hosts, which are network namespaces here."""

import contextlib
import getpass
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pycollective._launch.cluster import ClusterError, place
from tests import hosts
from tests.processes import CLI, MPIRUN, run, script, started

REPORT = """
    comm = pc.init()
    assert comm.allreduce(np.ones(100_000))[-1] == comm.size
    print(comm.transport, comm.local_size, *sys.argv[1:])
"""


@pytest.fixture
def machines():
    with hosts.network(3) as machines:
        for machine in machines:  # as on hosts that run Docker
            machine.ip("link add docker0 up type bridge")
            machine.ip("address add 172.17.0.1/16 dev docker0")
        yield machines


def start_ranks(stack, placement, path, address, prefix=lambda machine: machine.prefix):
    env = {
        "PYCOLLECTIVE_ADDRESS": address,
        "PYCOLLECTIVE_SIZE": str(len(placement)),
        "PYCOLLECTIVE_TOKEN": "t",
    }
    ranks = [
        stack.enter_context(
            started(
                [*prefix(machine), sys.executable, "-u", path],
                {**env, "PYCOLLECTIVE_RANK": str(rank)},
            )
        )
        for rank, machine in reversed(list(enumerate(placement)))
    ]
    return ranks[::-1]


def outputs(ranks):
    return ["".join(rank.communicate(timeout=60)) for rank in ranks]


def test_ipv6(machines, tmp_path):
    a, b, _ = machines
    with contextlib.ExitStack() as stack:
        ranks = start_ranks(stack, [a, a, b], script(tmp_path, REPORT), "[fd77::1]:29400")
        assert outputs(ranks) == ["shm+tcp 2\n"] * 2 + ["shm+tcp 1\n"]


def test_a_host_whose_own_name_resolves_to_loopback(machines, tmp_path):
    a, b, c = machines

    def with_names(machine):
        names = tmp_path / machine.name
        names.write_text(f"{'127.0.1.1' if machine is a else a.address} master\n")
        return [*machine.prefix, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names]

    with contextlib.ExitStack() as stack:
        ranks = start_ranks(
            stack, [a, b, a, c], script(tmp_path, REPORT), "master:29400", with_names
        )
        assert outputs(ranks) == ["shm+tcp 2\n", "shm+tcp 1\n"] * 2


def test_only_the_larger_side_of_a_partition_goes_on(machines, tmp_path):
    program = """
        comm = pc.init(silence_timeout=1.5)
        old = comm.rank
        print("in")
        try:
            while True:
                comm.allreduce(np.ones(1000))
        except pc.PeerError as error:
            assert "was cut off" in str(error), error
        print("going on with", comm.shrink().allgather(old))
    """
    a, b, c = machines
    with contextlib.ExitStack() as stack:
        ranks = start_ranks(stack, [a, a, b, c, b], script(tmp_path, program), f"{a.address}:29400")
        assert [rank.stdout.readline() for rank in ranks] == ["in\n"] * 5
        a.partition()
        texts = outputs(ranks)
    assert all("so it must stop" in text and "going on with [" not in text for text in texts[:2]), (
        texts
    )
    assert texts[2:] == ["going on with [2, 3, 4]\n"] * 3


GO_ON = """
    comm = pc.init()
    old = comm.rank
    print(os.getpid())
    try:
        while True:
            comm.allreduce(np.ones(1000))
    except pc.PeerError:
        start = time.monotonic()
    try:
        print(comm.shrink().allgather(old), "quickly" * (time.monotonic() < start + 5))
    except pc.PeerError as error:
        print("stopping" if "so it must stop" in str(error) else error)
"""


def test_only_one_side_of_a_firewall_that_resets_goes_on(machines, tmp_path):
    a, b, _ = machines
    with contextlib.ExitStack() as stack:
        ranks = start_ranks(stack, [a, a, b, b], script(tmp_path, GO_ON), f"{a.address}:29400")
        assert all(rank.stdout.readline() for rank in ranks)
        a.reject()
        b.reject()
        assert outputs(ranks) == ["[0, 1] quickly\n"] * 2 + ["stopping\n"] * 2


@pytest.mark.parametrize(
    ("placement", "killed", "expected"),
    [
        ("abc", [0], "[1, 2] quickly"),  # a majority needs no witness
        ("aaab", [0, 1], "[2, 3] quickly"),  # rank 2 is one
        ("ab", [1], "[0] quickly"),
        ("ab", [0], "stopping"),  # to rank 1 it looks like a firewall
    ],
)
def test_a_death_on_another_host_counts_only_with_a_witness(
    machines, tmp_path, placement, killed, expected
):
    places = [machines["abc".index(letter)] for letter in placement]
    with contextlib.ExitStack() as stack:
        ranks = start_ranks(stack, places, script(tmp_path, GO_ON), f"{places[0].address}:29400")
        pids = [int(rank.stdout.readline()) for rank in ranks]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in killed:
                os.kill(pids[rank], number)
        texts = outputs([rank for number, rank in enumerate(ranks) if number not in killed])
    assert set(texts) == {expected + "\n"}


@pytest.mark.heavy
def test_a_refused_data_connection_is_an_error_and_parts_the_ranks(machines, tmp_path):
    program = """
        comm = pc.init()
        comm.barrier()
        print("in")
        while not os.path.exists(sys.argv[0] + ".go"):
            time.sleep(0.01)
        try:
            comm.send(1, 1) if comm.rank == 0 else None
            comm.recv(1 - comm.rank)
        except pc.PeerError as error:
            print(error)
        print("going on with", comm.shrink().size)
    """
    (a, b, _), path = machines, script(tmp_path, program)
    with contextlib.ExitStack() as stack:
        ranks = start_ranks(stack, [a, b], path, f"{a.address}:29400")
        assert all(rank.stdout.readline() for rank in ranks)
        b.reject("tcp flags & (syn | ack) == syn")
        path.with_suffix(".py.go").touch()
        texts = outputs(ranks)
    assert all("with rank 0 is broken (Connection refused)" in text for text in texts)
    assert "going on with 1" in texts[0] and "so it must stop" in texts[1]


def test_mpirun(machines, tmp_path):
    program = """
        comm = pc.init()
        for sub in (comm, comm.split(comm.rank % 2), comm.split(comm.rank // 2)):
            assert sub.allreduce(np.ones(100_000))[-1] == sub.size
            os.write(1, f"{sub.transport} {sub.local_size}\\n".encode())
    """
    parts = [["-np", "2", *m.prefix, sys.executable, script(tmp_path, program)] for m in machines]
    lines = run([MPIRUN, *parts[0], ":", *parts[1]]).stdout.splitlines()
    assert sorted(lines) == ["mpi 1"] * 4 + ["shm 2"] * 4 + ["shm+mpi 2"] * 4


@pytest.fixture
def over_ssh(machines, tmp_path):
    """The start of a `pycollective run` on the first host, with a real sshd on the other two."""
    sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin")
    if not sshd or not shutil.which("ssh"):
        pytest.skip("it needs OpenSSH's server and client")
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("a sanitizer that is preloaded here does not survive ssh")
    os.makedirs("/run/sshd", exist_ok=True)
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    settings = [
        f"HostKey={key}",
        f"AuthorizedKeysFile={key}.pub",
        "StrictModes=no",
        "PidFile=none",
        "UsePAM=yes",
    ]
    ssh = f"ssh -F /dev/null -i {key} -o StrictHostKeyChecking=no -o LogLevel=ERROR"
    ssh += " -o UserKnownHostsFile=/dev/null"
    with contextlib.ExitStack() as stack:
        for machine in machines[1:]:
            command = [
                *machine.prefix,
                sshd,
                "-De",
                "-f",
                "/dev/null",
                *(f"-o{one}" for one in settings),
            ]
            server = stack.enter_context(started(command))
            stack.callback(server.terminate)
            assert "listening" in server.stderr.readline()
        yield [*machines[0].prefix, *CLI, "run", "--ssh", ssh]


def test_ssh_with_arguments_as_they_are(over_ssh, machines, tmp_path):
    program = (
        REPORT
        + """
    import psutil
    token = os.environ["PYCOLLECTIVE_TOKEN"]
    commands = [p.info["cmdline"] for p in psutil.process_iter(["cmdline"])]
    assert token not in str(commands)
    assert os.environ["CHOSEN"] == "a'b"

    names = "RANK", "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"
    assert "".join(os.environ[name] for name in names) == ["00023", "10123", "21013"][comm.rank]
    import socket
    store = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    server = comm.rank or socket.create_server(("", store[1]))
    comm.barrier()
    socket.create_connection(store).close()
    comm.barrier()
    """
    )
    hostfile, word = tmp_path / "hosts", "$(touch x); 'a  b\""
    _, b, c = (machine.address for machine in machines)
    hostfile.write_bytes(f"\ufeff# ours\r\n{b} slots=2\r\n\r\n{getpass.getuser()}@{c}".encode())
    command = [*over_ssh, "-n", 3, "--hostfile", hostfile, "--prefix", "--env", "CHOSEN"]
    lines = run(
        [*command, script(tmp_path, program), word], {"CHOSEN": "a'b"}, cwd=tmp_path
    ).stdout.splitlines()
    assert sorted(lines) == [
        f"[{rank}] shm+tcp {local} {word}" for rank, local in enumerate([2, 2, 1])
    ]


def test_ssh_beside_this_host_with_a_failure(over_ssh, machines, tmp_path):
    program = REPORT + "    sys.exit(7) if comm.rank == 1 else comm.barrier()"
    done = run(
        [*over_ssh, "--hosts", f"localhost,{machines[1].address}", script(tmp_path, program)],
        check=False,
    )
    assert done.returncode == 7 and done.stderr.endswith("rank 1 exited with status 7.\n")


@pytest.mark.heavy
def test_status_at_a_launcher_that_has_no_rank(over_ssh, machines, tmp_path):
    path = script(tmp_path, "comm = pc.init(); print(); comm.recv(1 - comm.rank)")
    with started([*over_ssh, "--hosts", ",".join(m.address for m in machines[1:]), path]) as job:
        assert job.stdout.readline() and job.stdout.readline()
        time.sleep(0.2)
        text = run([*machines[0].prefix, *CLI, "status", job.pid]).stdout
        assert text.count(f"{path.name}:4") == 2 and "looks like a deadlock" in text
        job.terminate()


def test_our_launcher_is_a_witness(over_ssh, machines, tmp_path):
    command = [*over_ssh, "--hosts", ",".join(m.address for m in machines[1:]), "--prefix"]
    with started([*command, script(tmp_path, GO_ON)]) as job:
        pids = dict(job.stdout.readline().split() for _ in range(2))
        os.kill(int(pids["[0]"]), signal.SIGKILL)
        assert job.communicate(timeout=60)[0] == "[1] [1] quickly\n" and job.returncode == 0


@pytest.mark.heavy
def test_our_launcher_lets_one_side_of_a_firewall_go_on(over_ssh, machines, tmp_path):
    """It reaches both, and must not tell rank 1 that rank 0 has ended, having gone on alone."""
    _, b, c = machines
    program = GO_ON.replace("start = time", "time.sleep(2 * old); start = time")
    command = [*over_ssh, "--hosts", f"{b.address},{c.address}", script(tmp_path, program)]
    with started(command) as job:
        assert job.stdout.readline() and job.stdout.readline()
        b.reject(f"ip saddr {c.address} tcp flags & rst == 0")
        c.reject(f"ip saddr {b.address} tcp flags & rst == 0")
        lines = job.communicate(timeout=60)[0].splitlines()
    assert lines in (["[0] quickly"], ["[0] quickly", "stopping"]) and job.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_remote_rank_outlives_the_launcher(over_ssh, machines, tmp_path, number):
    path = script(tmp_path, "pc.init().barrier(); print(os.getpid()); time.sleep(100)")
    with started([*over_ssh, "--hosts", ",".join(m.address for m in machines[1:]), path]) as job:
        ranks = [psutil.Process(int(job.stdout.readline())) for _ in range(2)]
        job.send_signal(number)
        job.wait(20)
        deadline = time.monotonic() + 10
        while any(rank.is_running() for rank in ranks):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_host_with_no_sshd(over_ssh, machines, tmp_path):
    done = run([*over_ssh, "--hosts", machines[0].address, script(tmp_path, "")], check=False)
    assert done.returncode == 2 and "refused" in done.stderr
    assert f"could not start on {machines[0].address}" in done.stderr


def test_placing_ranks():
    def counts(entries, size):
        return [(host, len(ranks)) for host, ranks in place(entries.split(","), size)]

    assert counts("a,b", 5) == [("a", 3), ("b", 2)]
    assert counts("a:4,[::1]:2,c", None) == [("a", 4), ("::1", 2), ("c", 1)]
    assert counts("a:4,b:4", 3) == [("a", 3)]
    for entries in ("a:2", "-oProxyCommand=x", "a;b"):
        with pytest.raises(ClusterError):
            counts(entries, 3)
