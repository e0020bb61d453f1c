"""The job's secret, which every connection must prove."""

import contextlib
import errno
import hashlib
import hmac
import os
import secrets
import stat
import tempfile
from pathlib import Path

from pycollective._errors import CollectiveError, writing

HOST_FOLDERS = "/tmp", "/dev/shm"
_UNUSABLE = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR}


def key_of(token: str | bytes) -> bytes:
    if not isinstance(token, str | bytes):
        raise TypeError(f"token must be a str or bytes, not {type(token).__name__}.")
    if not token:
        raise ValueError("token is empty. Use a long random string, the same on every rank.")
    return hashlib.sha256(os.fsencode(token)).digest()


def default_token(spans_hosts: bool | None = None) -> str:
    """Returns PYCOLLECTIVE_TOKEN, or else the user's token file, which is made on first use.

    Where the home folder cannot hold that, a file of this host's serves a job on one host.
    """
    if token := os.environ.get("PYCOLLECTIVE_TOKEN"):
        return token
    try:
        path = Path.home() / ".pycollective" / "token"  # RuntimeError for a user with no home
        path.parent.mkdir(mode=0o700, exist_ok=True)
        _make(path)
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno not in _UNUSABLE:
            raise
        if spans_hosts or not (local := _host_file()):
            raise CollectiveError(
                f"The ranks need a common token, and the home folder cannot hold one ({error}). "
                "Set PYCOLLECTIVE_TOKEN to a long random string, the same on every rank."
            ) from error
        path = local
    if path.stat().st_mode & 0o077:
        raise PermissionError(f"Other users can read the token in {path}. Run: chmod 600 {path}")
    if not (token := path.read_text().strip()):
        raise CollectiveError(f"The token in {path} is empty. Delete the file to get a new one.")
    return token


def derived_token(label: str) -> str:
    """Returns a job's token, which the user's other hosts can work out from the public `label`.
    With no label it is the user's own."""
    own = default_token(spans_hosts=True)
    return hmac.new(key_of(own), label.encode(), "sha256").hexdigest() if label else own


def _make(path: Path) -> None:
    if not path.exists():
        # Ranks race to make it. A link appears whole or not at all, and only the first succeeds.
        with writing(path), tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)


def _host_file() -> Path | None:
    """Returns a token file in a folder for temporary files, unless another user has made it."""
    for folder in filter(None, (os.environ.get("TMPDIR"), *HOST_FOLDERS)):
        path = Path(folder, f"pycollective-token-{os.geteuid()}")
        with contextlib.suppress(OSError):
            _make(path)
            found = path.lstat()
            if stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid():
                return path
    return None
