"""Finds which launcher started this process, from its environment and its ancestors'."""

import contextlib
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pycollective._bootstrap import slurm
from pycollective._bootstrap.network import LOOPBACK, is_loopback, parse_address, resolve
from pycollective._errors import CollectiveError

CLAIM = "_PYCOLLECTIVE_CLAIM"
PORT_CHOICES = 4
FIRST_PORT, PORT_COUNT = 20000, 9000  # below Linux's ephemeral ports and torchrun's default


class Address(NamedTuple):
    """Where rank 0 listens: on the first of the ports that is free."""

    host: str
    ports: tuple[int, ...]
    label: str = ""  # joins the token, so that jobs which draw the same port keep apart
    spans_hosts: bool | None = False  # as another launcher says; None if that leaves it open
    among: str = ""  # a Slurm host list, if `host` is only a guess and rank 0 is on one of these

    def interface(self) -> str | None:
        """Returns the address that rank 0 listens on; None for every interface."""
        if self.spans_hosts is not False:  # others may come by another name, or through NAT
            return None
        hosts = resolve(self.host)
        # Many systems resolve their own name to 127.0.1.1, though other hosts resolve it well.
        misleading = is_loopback(hosts[0]) and self.host not in (*hosts, "localhost")
        return None if misleading else hosts[0]

    def guesses(self) -> Iterator[str]:
        """Yields for ever the host to try next. Every second one is `host`, the likeliest."""
        others = [host for host in slurm.expand_hosts(self.among) if host != self.host]
        for other in itertools.cycle(others or [self.host]):
            yield from (self.host, other)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.among or host}:{'/'.join(map(str, self.ports))}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, port = parse_address(text)
        return cls(host, (port,))

    @classmethod
    def derive(cls, host: str, *variables: str) -> "Address":
        """Derives ports from a launcher's job ids, so that all ranks get the same ones."""
        label = repr([os.environ.get(name) for name in variables])
        draws = [hashlib.sha256(f"{i}{label}".encode()).digest() for i in range(PORT_CHOICES)]
        ports = (FIRST_PORT + int.from_bytes(draw, "little") % PORT_COUNT for draw in draws)
        return cls(host, tuple(ports), label)


class Launch(NamedTuple):
    """What one launcher's variables say about this process."""

    launcher: str
    rank: int | None
    size: int | None
    variables: tuple[str, ...]  # the names of those that gave the rank and the size
    address: Address | None = None  # where the ranks can meet without MPI
    has_mpi: bool = True
    pmi: str = ""  # the interface that the launcher offers to MPI: "PMI", "PMIx" or "PALS"


def _number(*names: str) -> int | None:
    for name in names:
        if text := os.environ.get(name, "").strip():
            try:
                return int(text)
            except ValueError:
                raise ValueError(f"{name}={text!r} must be an integer.") from None
    return None


def _torchrun() -> Launch:
    """Reads torchrun's variables. MASTER_PORT is taken by torch's store, so we derive another."""
    size, local = _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE")
    spans_hosts = False if size in (1, local) else None if local is None else True
    host = LOOPBACK if spans_hosts is False else os.environ["MASTER_ADDR"]
    ids = "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"
    address = Address.derive(host, *ids)._replace(spans_hosts=spans_hosts)
    return Launch("torchrun", _number("RANK"), size, ("RANK", *ids), address, has_mpi=False)


def _srun() -> Launch:
    nodes, ids = slurm.step_nodes(), ("SLURM_JOB_ID", "SLURM_STEP_ID")
    count, address = _number("SLURM_STEP_NUM_NODES"), None
    if count == 1:
        address = Address.derive(LOOPBACK, *ids)
    elif nodes:
        address = Address.derive(slurm.likely_node_of_rank_0(), *ids)
        address = address._replace(spans_hosts=True if count else None, among=nodes)
    offers = {"PALS_RANKID": "PALS", "PMIX_RANK": "PMIx", "PMI_RANK": "PMI"}
    pmi = next((name for variable, name in offers.items() if variable in os.environ), "")
    launch = _told_by("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", pmi if address else "")
    return launch._replace(address=address, has_mpi=bool(pmi) or address is None)


def _told_by(launcher: str, rank: str, size: str, pmi: str = "") -> Launch:
    return Launch(launcher, _number(rank), _number(size), (rank, size), pmi=pmi)


def foreign() -> list[Launch]:
    """Lists other launchers' jobs in their usual nesting: torchrun, then mpirun, then Slurm."""
    env, found, step = os.environ, [], slurm.in_step()
    pmix = "PMIx" if "PMIX_RANK" in env else ""
    if "OMPI_COMM_WORLD_RANK" in env:
        found.append(_told_by("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", pmix))
    # srun's own PMI sets PMI_JOBID, and its cray_shasta may set PMI_RANK beside PALS_RANKID.
    if "MPI_LOCALRANKID" in env or not (step and {"PMI_JOBID", "PALS_RANKID"} & env.keys()):
        ranks = [name for name in ("PMI_RANK", "PMI_ID") if name in env]
        pmi = "PMI" if "MPI_LOCALRANKID" in env else ""  # MPICH's mpirun sets that
        found += [_told_by("mpirun", name, "PMI_SIZE", pmi) for name in ranks[:1]]
    if step and not slurm.is_interactive():
        found.append(_srun())
    if not found and not step:
        ranks = [name for name in ("PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK") if env.get(name)]
        found += [_told_by("an MPI launcher", name, "FLUX_JOB_SIZE", pmix) for name in ranks[:1]]
    return [_torchrun(), *found] if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys() else found


def _moved(launch: Launch, address: Address) -> Launch:
    """Makes another launcher's ranks meet at the address that the user has given."""
    spans_hosts = bool(launch.address and launch.address.spans_hosts)
    return launch._replace(address=address._replace(spans_hosts=spans_hosts), has_mpi=False)


def _launches() -> list[Launch]:
    """Lists every job that the environment describes."""
    text = os.environ.get("PYCOLLECTIVE_ADDRESS")
    address = Address.parse(text) if text else None
    own, others = _told_by("pycollective", "PYCOLLECTIVE_RANK", "PYCOLLECTIVE_SIZE"), foreign()
    if address and own.rank is not None and own.size is not None:
        # Our launcher sets torch's variables too, and they describe no second job.
        others = [one for one in others if not (_is_by_hand(one) and one.rank == own.rank)]
        return [own._replace(address=address, has_mpi=False), *others]
    if own.rank is None and own.size is None:
        if not address:
            return others
        if others and all(launch.size is not None for launch in others):
            return [_moved(launch, address) for launch in others]
    missing = [
        f"PYCOLLECTIVE_{name}"
        for name, value in (("ADDRESS", address), ("RANK", own.rank), ("SIZE", own.size))
        if value is None
    ]
    raise CollectiveError(
        f"{' and '.join(missing)} must be set too: a job is described by PYCOLLECTIVE_ADDRESS, "
        "PYCOLLECTIVE_RANK and PYCOLLECTIVE_SIZE together."
    )


def ancestors(pid: int) -> Iterator[int]:
    """Yields a process's parent, then the parent of that, as far as /proc tells."""
    with contextlib.suppress(OSError):
        while pid := int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]):
            yield pid


def _environments() -> Iterator[set[bytes]]:
    """Yields the environments of our ancestors, up to the first that we may not read."""
    with contextlib.suppress(OSError):
        for pid in ancestors(os.getpid()):
            yield set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))


def _depth(launch: Launch) -> int:
    """Counts the ancestors through which a launcher's variables were inherited."""
    names = [name for name in launch.variables if name in os.environ]
    pairs = {os.fsencode(f"{name}={os.environ[name]}") for name in names}
    return sum(1 for _ in itertools.takewhile(pairs.issubset, _environments()))


def _is_by_hand(launch: Launch) -> bool:
    """Were torch's variables set without torchrun, as programs, images and operators do?"""
    return launch.launcher == "torchrun" and "TORCHELASTIC_RUN_ID" not in os.environ


def _innermost(launches: list[Launch]) -> Launch:
    """Picks the launcher whose variables were set last. In a tie, a job of one rank loses."""
    serious = [one for one in launches if not (_is_by_hand(one) and one.size == 1)] or launches
    if len(serious) == 1:
        return serious[0]
    depths = {one: _depth(one) for one in serious}
    nearest = [one for one in depths if depths[one] == min(depths.values())]
    first, *others = [one for one in nearest if one.size != 1] or nearest
    for other in others:
        if _is_by_hand(first) and (
            other.rank != first.rank or other.size not in (None, first.size)
        ):
            raise CollectiveError(
                f"RANK and WORLD_SIZE make this process rank {first.rank} of {first.size}, but "
                f"{other.launcher} started it as rank {other.rank} of {other.size or 'several'}. "
                f"Unset RANK to join {other.launcher}'s job, or set PYCOLLECTIVE_ADDRESS, "
                "PYCOLLECTIVE_RANK and PYCOLLECTIVE_SIZE."
            )
    return first


def claim() -> None:
    """Marks this process as the launcher's rank, so that its children do not join too."""
    if detect():
        os.environ[CLAIM] = f"{os.getpid()} {_launches()}"
    elif slurm.is_interactive():  # or MPI_Init would wait for the step's other tasks
        for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
            del os.environ[name]


def _is_inherited(launch: Launch) -> bool:
    owner, _, claimed = os.environ.get(CLAIM, "").partition(" ")
    if repr(launch) not in claimed or owner == str(os.getpid()):
        return False
    # An mpirun that a rank starts may hand out the very same numbers; it stands between us then.
    spawned = getattr(sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__"
    return bool(launch.address) or owner == str(os.getppid()) or spawned


def detect() -> Launch | None:
    """Returns the innermost launcher's job; None under plain python or in a rank's own child."""
    launches = [launch for launch in _launches() if not _is_inherited(launch)]
    return _innermost(launches) if launches else None
