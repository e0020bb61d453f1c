"""The job's secret, which every connection must prove."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from pathlib import Path

from pycollective._errors import writing


def key_of(token: str | bytes) -> bytes:
    if not isinstance(token, str | bytes):
        raise TypeError(f"token must be a str or bytes, not {type(token).__name__}.")
    if not token:
        raise ValueError("token is empty. Use a long random string, the same on every rank.")
    return hashlib.sha256(os.fsencode(token)).digest()


def default_token() -> str:
    """Returns PYCOLLECTIVE_TOKEN, or else the user's token file, which is made on first use."""
    if token := os.environ.get("PYCOLLECTIVE_TOKEN"):
        return token
    path = Path.home() / ".pycollective" / "token"
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # Ranks race to make it. A link appears whole or not at all, and only the first succeeds.
        with writing(path), tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise PermissionError(f"Other users can read the token in {path}. Run: chmod 600 {path}")
    return path.read_text().strip()
