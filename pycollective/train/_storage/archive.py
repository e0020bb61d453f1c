"""The container of model files and checkpoints: an .npz of arrays and a JSON header, no pickle."""

import contextlib
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


def check_writable(path: Path) -> None:
    """Raises if `path` cannot be written, so that a long run fails at its start."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} cannot be written: it is a folder or a device, not a file.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written: its folder is read-only.")


def write(path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Arrays) -> None:
    """Writes atomically: if the process is killed, `path` is the old file or the new one."""
    text = json.dumps({"format": f"pycollective {kind}", "version": version, **header})
    members: dict[str, Any] = {"header": np.array(text), **arrays}
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as file:
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:  # it names the draft, or on a full disk no file at all
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(FileNotFoundError):
            draft.unlink()


def read(path: Path, kind: str, version: int) -> tuple[dict[str, Any], Arrays]:
    """Returns the header and the arrays of a file of any format version from 1 to `version`."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as members:
                arrays = dict(members)
            header = json.loads(str(arrays.pop("header")))
            found, found_version = header["format"], header["version"]
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a pycollective {kind}, or it is damaged.") from None
    if found != f"pycollective {kind}":
        raise ValueError(f"{path} is a {found}, not a {kind}.")
    if found_version not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {found_version}, but this pycollective reads up to "
            f"version {version}. Upgrade pycollective."
        )
    return header, arrays
