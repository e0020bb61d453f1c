"""Finds which launcher started this process, from its environment and its ancestors'."""

import contextlib
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pycollective._bootstrap.network import LOOPBACK, parse_address
from pycollective._errors import CollectiveError

CLAIM = "_PYCOLLECTIVE_CLAIM"
PORT_CHOICES = 4
FIRST_PORT, PORT_COUNT = 20000, 9000  # below Linux's ephemeral ports and torchrun's default


class Address(NamedTuple):
    """Where rank 0 listens: on the first of the ports that is free."""

    host: str
    ports: tuple[int, ...]
    label: str = ""  # joins the token, so that jobs which draw the same port keep apart

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{'/'.join(map(str, self.ports))}"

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


def _number(*names: str) -> int | None:
    for name in names:
        if text := os.environ.get(name, "").strip():
            try:
                return int(text)
            except ValueError:
                raise ValueError(f"{name}={text!r} must be an integer.") from None
    return None


def first_host(hostlist: str) -> str:
    """Returns the first host of a Slurm host list, such as "rack[1-2]node[03,07-09],login"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hostlist).partition(",")[0]


def _torchrun() -> Launch:
    """Reads torchrun's variables. MASTER_PORT is taken by torch's store, so we derive another."""
    size = _number("WORLD_SIZE")
    host = LOOPBACK if _number("LOCAL_WORLD_SIZE") == size else os.environ["MASTER_ADDR"]
    ids = "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"
    address = Address.derive(host, *ids)
    return Launch("torchrun", _number("RANK"), size, ("RANK", *ids), address, has_mpi=False)


def _srun() -> Launch:
    env = os.environ
    nodes = (
        env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    )
    host = LOOPBACK if _number("SLURM_STEP_NUM_NODES") == 1 else first_host(nodes or "")
    address = Address.derive(host, "SLURM_JOB_ID", "SLURM_STEP_ID") if host else None
    has_mpi = "PMI_RANK" in env or "PMIX_RANK" in env or address is None
    return _told_by("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")._replace(
        address=address, has_mpi=has_mpi
    )


def _told_by(launcher: str, rank: str, size: str) -> Launch:
    return Launch(launcher, _number(rank), _number(size), (rank, size))


def _foreign() -> list[Launch]:
    """Lists other launchers' jobs in their usual nesting: torchrun, then mpirun, then Slurm."""
    env, found = os.environ, []
    if "OMPI_COMM_WORLD_RANK" in env:
        found.append(_told_by("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
    # A batch script has SLURM_PROCID too, but is one process. srun's own PMI sets PMI_JOBID.
    step = "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env
    if "MPI_LOCALRANKID" in env or not (step and "PMI_JOBID" in env):
        ranks = [name for name in ("PMI_RANK", "PMI_ID") if name in env]
        found += [_told_by("mpirun", name, "PMI_SIZE") for name in ranks[:1]]
    if step:
        found.append(_srun())
    if not found:
        ranks = [name for name in ("PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK") if env.get(name)]
        found += [_told_by("an MPI launcher", name, "FLUX_JOB_SIZE") for name in ranks[:1]]
    return [_torchrun(), *found] if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys() else found


def _launches() -> list[Launch]:
    """Lists every job that the environment describes."""
    text = os.environ.get("PYCOLLECTIVE_ADDRESS")
    address = Address.parse(text) if text else None
    own, foreign = _told_by("pycollective", "PYCOLLECTIVE_RANK", "PYCOLLECTIVE_SIZE"), _foreign()
    if address and own.rank is not None and own.size is not None:
        # Our launcher sets torch's variables too, and they describe no second job.
        foreign = [one for one in foreign if not (_is_by_hand(one) and one.rank == own.rank)]
        return [own._replace(address=address, has_mpi=False), *foreign]
    if own.rank is None and own.size is None:
        if not address:
            return foreign
        if foreign and all(launch.size is not None for launch in foreign):
            return [launch._replace(address=address, has_mpi=False) for launch in foreign]
    missing = [
        f"PYCOLLECTIVE_{name}"
        for name, value in (("ADDRESS", address), ("RANK", own.rank), ("SIZE", own.size))
        if value is None
    ]
    raise CollectiveError(
        f"{' and '.join(missing)} must be set too: a job is described by PYCOLLECTIVE_ADDRESS, "
        "PYCOLLECTIVE_RANK and PYCOLLECTIVE_SIZE together."
    )


def _ancestors() -> Iterator[set[bytes]]:
    """Yields the environment of our parent, then of its parent, as far as /proc tells."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            yield set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _depth(launch: Launch) -> int:
    """Counts the ancestors through which a launcher's variables were inherited."""
    names = [name for name in launch.variables if name in os.environ]
    pairs = {os.fsencode(f"{name}={os.environ[name]}") for name in names}
    return sum(1 for _ in itertools.takewhile(pairs.issubset, _ancestors()))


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
