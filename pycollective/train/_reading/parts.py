"""Finds the files of a data set, and reads each as bytes of an ASCII-compatible encoding."""

import bz2
import codecs
import contextlib
import glob
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pycollective as pc
from pycollective.train._base.encoding import wide_encoding
from pycollective.train._reading.shard import Paths

BLOCK = 1 << 20
SAMPLE = 1 << 14
ENCODING_SAMPLE = 1 << 10


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), "zstd")


# By the bytes that a file starts with.
DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18": _open_zstd,
}
ZIP, PARQUET = rb"PK\x03\x04", rb"PAR1[\x00-\x08\x15]"
NOT_TEXT = {
    rb"\xd0\xcf\x11\xe0": "a spreadsheet",
    rb"(?s).{257}ustar[ \0]": "a tar archive",
    b"|".join([ZIP, PARQUET, *DECOMPRESSORS]): "packed twice",
    rb"(?s).{0,7}\0": "binary",
}
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def _start(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(8)


class Part:
    """One file of a data set. It is decompressed, and converted from UTF-16, as it is read."""

    def __init__(self, path: Path, root: Path, member: zipfile.ZipInfo | None = None) -> None:
        """`root` is the path that the user gave, and `member` a file in the zip archive `path`."""
        self.path, self.root, self._member = path, root, member
        self.name = f"{path}/{member.filename}" if member else str(path)
        self.size = member.compress_size if member else path.stat().st_size
        self.fingerprint = [self.size, member.CRC if member else self._checksum()]
        start = _start(path)
        openers = (opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, start))
        self._decompressor = next(openers, None)
        self.compressed = bool(member or self._decompressor)
        self.is_parquet = bool(re.match(PARQUET, start))
        if self.is_parquet:
            return
        first = next(self._raw(0, ENCODING_SAMPLE), b"")
        self._encoding, self._skip = wide_encoding(first), 3 * first.startswith(codecs.BOM_UTF8)
        for pattern, what in NOT_TEXT.items():
            if re.match(pattern, first) and not (self._encoding and what == "binary"):
                raise ValueError(f"{self.name} is {what}. Unpack it, or save it as CSV or Parquet.")
        if not first:
            self.size = 0
        elif not self.compressed:
            self.size = sum(map(len, self.blocks(0))) if self._encoding else self.size - self._skip

    def _checksum(self) -> int:
        """Covers enough to tell files apart, without every rank reading all of a large one."""
        checksum = 0
        with open(self.path, "rb") as file:
            for at in (*range(0, self.size, max(self.size // 64, SAMPLE)), self.size - SAMPLE):
                file.seek(max(at, 0))
                checksum = zlib.crc32(file.read(SAMPLE), checksum)
        return checksum

    def _open(self) -> Any:
        if not self._member:
            return self._decompressor(self.path) if self._decompressor else open(self.path, "rb")
        try:
            with zipfile.ZipFile(self.path) as archive:  # an open member keeps the file open
                return archive.open(self._member.filename)
        except RuntimeError as error:  # a password, or an unknown method
            raise ValueError(f"{self.name} cannot be read: {error}. Unpack it.") from None

    def _raw(self, start: int, size: int = BLOCK) -> Generator[bytes, None, None]:
        try:
            with self._open() as file:
                (file.read if self.compressed else file.seek)(start)
                while block := file.read(size):
                    yield block
        except DAMAGE as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"{self.name} is damaged or cut short: {error}") from None

    def blocks(self, start: int) -> Generator[bytes, None, None]:
        """Yields the bytes from `start` on. Offsets count UTF-8, after any byte-order mark."""
        if not self._encoding:
            yield from self._raw(start + self._skip)
            return
        try:
            for text in codecs.iterdecode(self._raw(0), self._encoding):
                block = text.encode()
                if start < len(block):
                    yield block[max(start, 0) :]
                start -= len(block)
        except UnicodeError as error:
            raise ValueError(f"{self.name} starts as {self._encoding}, but {error}") from None

    def head(self, most: int = 200) -> list[bytes]:
        """Returns the first lines, with their line ends."""
        text = b""
        with contextlib.closing(self.blocks(0)) as blocks:
            for block in blocks:
                text += block
                if max(text.count(b"\n"), text.count(b"\r")) > 4:
                    break
            lines = text.splitlines(keepends=True)
            return (lines[:-1] if next(blocks, None) else lines)[:most]

    def line_number(self, offset: int) -> int:
        """Returns the number of the line at `offset`. It reads all before it, which is slow."""
        number, last = 1, b""
        for block in self.blocks(0):
            if offset <= 0:
                break
            text = block[:offset]
            number += text.count(b"\n") + text.count(b"\r") - (last + text).count(b"\r\n")
            last, offset = text[-1:], offset - len(block)
        return number


def _natural(path: Path) -> tuple[list[str | int], str]:
    """A sort key that puts part-2 before part-10."""
    words = re.split(r"([0-9]+)", str(path))
    return [int(word) if i % 2 else word for i, word in enumerate(words)], str(path)


def _files(path: Path) -> list[Path]:
    """Expands a folder or a glob, without Hadoop's and Spark's files such as _SUCCESS and .crc."""
    if path.is_file():
        return [path]
    if path.is_dir():
        inside = sorted((one for one in path.iterdir() if one.name[0] not in "._"), key=_natural)
        return [file for one in inside for file in _files(one)]
    if path.exists():
        raise ValueError(f"{path} is a pipe or a device, but each rank must seek in it. Save it.")
    matches = sorted(map(Path, glob.glob(str(path))), key=_natural)
    if not matches or matches == [path]:
        raise FileNotFoundError(f"There is no file {path}.")
    return [file for one in matches if one.name[0] != "_" for file in _files(one)]


def _parts(path: Path, root: Path) -> list[Part]:
    """Returns a file as one part, and a zip archive as a folder of parts."""
    if not re.match(ZIP, _start(path)):
        return [Part(path, root)]
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(one.filename): one for one in archive.infolist() if not one.is_dir()}
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is a zip archive, but damaged or cut short: {error}") from None
    if {Path("[Content_Types].xml"), Path("mimetype")} & members.keys():
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV.")
    shown = (name for name in members if all(word[0] not in "._" for word in name.parts))
    return [Part(path, root, members[name]) for name in sorted(shown, key=_natural)]


def find(paths: Paths) -> list[Part]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if "" in given:
        raise FileNotFoundError("The path is empty.")
    roots = [Path(os.path.expanduser(path)) for path in given]
    parts = [part for root in roots for file in _files(root) for part in _parts(file, root)]
    if not parts:
        raise FileNotFoundError(f"There are no data files in {paths}.")
    return parts


def check_same(comm: pc.Communicator, parts: list[Part]) -> None:
    """Raises MismatchError unless all ranks see the same contents. The names may differ."""
    own = [(ascii(part.name), part.fingerprint) for part in parts]
    first = comm.broadcast(own)
    difference = None
    if len(own) != len(first):
        difference = f"rank 0 sees {len(first)} files, but rank {comm.rank} sees {len(own)}"
    for (name, theirs), (own_name, ours) in zip(first, own, strict=False):
        if theirs != ours and not difference:
            difference = (
                f"rank 0's {name} ({theirs[0]:,} bytes) differs from rank {comm.rank}'s {own_name} "
                f"({ours[0]:,} bytes)"
            )
    for rank, found in enumerate(comm.allgather(difference)):
        if found:
            raise pc.MismatchError(
                f"read_shard: {found}. Every rank must see the same files.", [0, rank]
            )
