"""TLS between hosts, which are network namespaces here."""

import concurrent.futures
import contextlib
import hmac
import json
import shutil
import socket
import ssl
import subprocess
import sys

import pytest

import pycollective as pc
from pycollective import _core
from pycollective._bootstrap import settings
from pycollective._bootstrap.token import key_of
from tests import hosts
from tests.bootstrap.proxy import Proxy
from tests.processes import launcher, run, script, started

NO_OPENSSL = {"PYCOLLECTIVE_OPENSSL": "/missing/libssl.so"}
PLAIN = {"PYCOLLECTIVE_ENCRYPT": "0"}
JOIN = """
    try:
        print(pc.init().allreduce(1))
    except pc.CollectiveError as error:
        print(type(error).__name__, error)
"""
needs_openssl_command = pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl")


@pytest.fixture
def machines():
    with hosts.network(2) as machines:
        yield machines


def job(placement, path, *envs):
    """Runs a rank on each host, with its own further variables, and returns what each printed."""
    common = {
        "PYCOLLECTIVE_ADDRESS": f"{placement[0].address}:29400",
        "PYCOLLECTIVE_SIZE": str(len(placement)),
        "PYCOLLECTIVE_TOKEN": "t",
        "PYCOLLECTIVE_JOIN_TIMEOUT": "40",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, (host, env) in enumerate(zip(placement, envs, strict=True)):
            env = {**common, "PYCOLLECTIVE_RANK": str(rank), **env}
            ranks.append(stack.enter_context(started([*host.prefix, sys.executable, path], env)))
        return ["".join(rank.communicate(timeout=60)) for rank in ranks]


def is_tls(stream):
    """Is it a hello that names TLS 1.3, and then nothing but protected records?"""
    kinds, at = [], 0
    while at + 5 <= len(stream):
        kinds.append(stream[at])
        at += 5 + int.from_bytes(stream[at + 3 : at + 5], "big")
    versions = (b"\0\x2b\0\3\2\3\4", b"\0\x2b\0\2\3\4")  # a client's extension, and a server's
    hello = kinds[0] == 22 and any(version in stream[:3000] for version in versions)
    return hello and set(kinds[1:]) <= {20, 23}


@pytest.mark.parametrize("encrypt", [True, False])
def test_what_the_wire_shows(machines, tmp_path, encrypt):
    program = f"""
    try:
        with pc.init(encrypt={encrypt}) as comm:
            print(comm.allgather("in a collective"))
            print(comm.sendrecv(b"in a message" * 9000, 1 - comm.rank, 1 - comm.rank)[-7:])
            time.sleep(comm.rank)  # so that rank 0 makes a survey
            comm.barrier()
            if comm.rank:
                raise ValueError("in a fault")
            comm.barrier()
    except (ValueError, pc.PeerError) as error:
        print(error)
    """
    env = {"PYCOLLECTIVE_TRACE": str(tmp_path / "trace.json"), "PYCOLLECTIVE_REPORT_AFTER": "0.1"}
    with Proxy() as proxy:
        for host in machines:
            proxy.intercept(host)
        for output in job(machines, script(tmp_path, program), env, env):
            assert "['in a collective', 'in a collective']\nb'message'" in output, output
            assert "in a fault" in output
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "allgather"} == {0, 1}
    of_join, of_survey, of_trace = b"mpi_allows_threads", b'"places"', b"waited_us"
    for marker in (
        b"in a collective",
        b"in a message",
        b"in a fault",
        of_join,
        of_survey,
        of_trace,
    ):
        assert any(marker in stream for stream in proxy.streams) != encrypt, marker
    assert {is_tls(stream) for stream in proxy.streams if len(stream) > 5} == {encrypt}


SENDING = "comm.send(x, 1) if comm.rank == 0 else print(comm.recv(0).sum()); comm.barrier()"


@pytest.mark.parametrize(
    ("call", "sizes", "position"),
    [
        ("print(comm.allreduce(x).sum())", range(2000, 9000), 1000),
        (SENDING, range(2000, 9000), -1),
        (SENDING, range(2000, 9000), 3),  # its length, so that the record never ends
        ("comm.recv(1 - comm.rank)", [38], 20),  # a heartbeat
        ("pass", range(200, 900), 100),  # peer info
    ],
    ids=["collective", "message", "length", "control", "join"],
)
def test_a_changed_byte_is_a_peer_error(machines, tmp_path, call, sizes, position):
    def change(data):
        if chosen := data[0] == 23 and len(data) in sizes:
            data[position] ^= 0x20
        return chosen

    program = f"""
    try:
        comm, x = pc.init(silence_timeout={2 if position == 3 else 30}), np.ones(600)
        {call}
        comm.barrier()
    except pc.PeerError as error:
        print("PeerError:", error)
    """
    with Proxy(change) as proxy:
        for host in machines:
            proxy.intercept(host)
        outputs = job(machines, script(tmp_path, program), {}, {})
    assert proxy.has_changed
    for output in outputs:  # the sender's own call may have been right
        assert output.removeprefix("1200.0\n").startswith("PeerError:"), outputs
    assert any("data was changed on its way" in output for output in outputs), outputs


def test_long_streams_through_small_buffers_and_a_change_of_key(machines, tmp_path):
    for host in machines:
        setting = "echo 4096 20000 20000 > /proc/sys/net/ipv4/tcp_wmem"
        subprocess.run([*host.prefix, "sh", "-c", setting], check=True)
    program = """
    comm = pc.init()
    other, rng = 1 - comm.rank, np.random.default_rng(0)
    for size in (0, 1, 16367, 16368, 16369, 131072, 131073, 3_000_001):
        x = rng.integers(0, 100, (2, size), np.uint8)
        assert (comm.allreduce(x[comm.rank]) == x.sum(0)).all()
        comm.send(mine := x[comm.rank].copy(), other)
        mine[:] = 0
        assert (comm.recv(other) == x[other]).all()
    for i in range(70_000):
        assert comm.send(i, 1) is None if comm.rank == 0 else comm.recv(0) == i
    print("done")
    """
    assert job(machines, script(tmp_path, program), {}, {}) == ["done\n"] * 2


def test_a_port_that_is_forwarded_from_loopback_is_encrypted_too(machines, tmp_path):
    a, b = machines
    with Proxy() as proxy:
        port = proxy.forward(b, "127.0.0.1", lambda client: (a.address, 29400))
        env = {"PYCOLLECTIVE_ADDRESS": f"127.0.0.1:{port}", "PYCOLLECTIVE_INTERFACE": "eth0"}
        assert job(machines, script(tmp_path, JOIN), {}, env) == ["2\n"] * 2
    assert [is_tls(stream[1:]) for stream in proxy.streams] == [True, True]


@pytest.mark.parametrize(
    ("envs", "text"),
    [
        ([{}, PLAIN], "MismatchError"),
        ([PLAIN | NO_OPENSSL, {}], "MismatchError"),
        ([{}, {}, NO_OPENSSL], "no usable OpenSSL"),
        ([NO_OPENSSL, {}], "no usable OpenSSL"),
    ],
)
def test_nothing_falls_back_to_plain_text(machines, tmp_path, envs, text):
    a, b = machines
    outputs = job([a, b, b][: len(envs)], script(tmp_path, JOIN), *envs)
    for output, env in zip(outputs, envs, strict=True):
        assert text in output and "encrypt=False" in output, outputs
        assert env != NO_OPENSSL or "/missing/libssl.so" in output


def test_a_wrong_token_is_named_between_hosts(machines, tmp_path):
    a, b = machines
    program = """
    for token in ["wrong", "t"] if os.environ["PYCOLLECTIVE_RANK"] == "1" else ["t"]:
        os.environ["PYCOLLECTIVE_TOKEN"] = token
    """ + JOIN.replace("\n", "\n    ")
    first, second = job([a, b], script(tmp_path, program), {}, {})
    assert first == "2\n" and second.endswith("\n2\n") and "refused this rank's token" in second


def test_a_newcomer_is_encrypted_and_one_that_disagrees_disturbs_nothing(machines, tmp_path):
    program = """
    address = os.environ["PYCOLLECTIVE_ADDRESS"]
    if os.environ["PYCOLLECTIVE_RANK"] == "0":
        comm = pc.connect(address, 1, 0)
        while (comm := comm.grow()).size == 1:
            time.sleep(0.01)
    else:
        try:
            pc.join(address, encrypt=False)
        except pc.MismatchError as error:
            print(error)
        comm = pc.join(address)
    print(comm.allgather("in a collective"))
    """
    with Proxy() as proxy:
        for host in machines:
            proxy.intercept(host)
        member, newcomer = job(machines, script(tmp_path, program), {}, {})
    assert member == "['in a collective', 'in a collective']\n"
    assert newcomer.startswith("This rank has encrypt=False") and newcomer.endswith(member)
    plain = [stream for stream in proxy.streams if stream and not is_tls(stream)]
    assert max(map(len, plain)) < 100  # the handshake that was refused


def test_openssl_is_needed_only_to_encrypt(machines, tmp_path):
    path, (a, _) = script(tmp_path, JOIN), machines
    assert job(machines, path, *[PLAIN | NO_OPENSSL] * 2) == ["2\n"] * 2
    assert job([a, a], path, *[NO_OPENSSL | {"PYCOLLECTIVE_TRANSPORT": "tcp"}] * 2) == ["2\n"] * 2


@pytest.mark.parametrize("name", ["run", "mpirun"])
def test_ranks_of_one_host_must_agree_too(tmp_path, name):
    program = """
    rank = os.environ.get("PMI_RANK") or os.environ["PYCOLLECTIVE_RANK"]
    os.environ["PYCOLLECTIVE_ENCRYPT"] = rank
    """
    output = run([*launcher(name, 2), script(tmp_path, program + JOIN)], check=False).stdout
    assert output.count("MismatchError") == output.count("encrypt=False") == 2


def test_the_setting(monkeypatch):
    assert settings.resolve().encrypt and not settings.resolve(encrypt=False).encrypt
    for unclear in (None, 0, "", "no"):
        with pytest.raises(TypeError, match="encrypt must be True or False"):
            settings.resolve(encrypt=unclear)
    for text, expected in {"0": False, "1": True, "": True}.items():
        monkeypatch.setenv("PYCOLLECTIVE_ENCRYPT", text)
        assert settings.resolve().encrypt is expected
    monkeypatch.setenv("PYCOLLECTIVE_ENCRYPT", "maybe")
    with pytest.raises(ValueError, match="PYCOLLECTIVE_ENCRYPT='maybe'"):
        settings.resolve()


@pytest.mark.skipif("_ssl" in sys.builtin_module_names, reason="this Python hides its OpenSSL")
def test_the_library_is_pythons_own():
    assert _core.openssl() == ssl.OPENSSL_VERSION


@needs_openssl_command
def test_a_python_without_ssl_takes_the_systems_library():
    program = "import sys; sys.modules['_ssl'] = None; from pycollective._core import openssl"
    assert run([sys.executable, "-c", f"{program}; print(openssl())"]).stdout.startswith("OpenSSL ")


@needs_openssl_command
def test_openssls_own_client_gets_tls_1_3_by_the_key_that_the_docs_give():
    psk = hmac.digest(key_of("t"), b"TLS 1.3 external PSK", "sha256")
    endpoint = _core.Endpoint(key_of("t"), 0, 2, 30)
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        command = ["openssl", "s_client", "-connect", f"127.0.0.1:{listener.getsockname()[1]}"]
        command += ["-psk_identity", "pycollective", "-psk"]
        endpoint.listen(listener)
        output = run([*command, psk.hex()], errors="replace").stdout
        assert (
            "Reused, TLSv1.3, Cipher is TLS_AES_128_GCM_SHA256" in output and "Temp Key" in output
        )
        assert run([*command, "00" * 32], check=False).returncode
    finally:
        endpoint.release()


@needs_openssl_command
def test_a_certificate_is_no_proof_of_the_token(tmp_path):
    pem = tmp_path / "server.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"]
    pem.write_text(run([*request, "-keyout", "-"]).stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        joining = pool.submit(pc.connect, address, 2, 1, "t", join_timeout=20)
        with listener.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(b"\xf2")  # asks for TLS
            with pytest.raises(ssl.SSLError):
                context.wrap_socket(connection, server_side=True)
        with pytest.raises(pc.CollectiveError, match="refused this rank's token"):
            joining.result(20)
