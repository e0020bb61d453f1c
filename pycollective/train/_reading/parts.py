"""Finds the files of a data set, and reads each as bytes of an ASCII-compatible encoding."""

import codecs
import contextlib
import glob
import gzip
import os
import re
import zlib
from collections.abc import Generator
from pathlib import Path

import pycollective as pc
from pycollective.train._base.encoding import wide_encoding
from pycollective.train._reading.shard import Paths

BLOCK = 1 << 20
SAMPLE = 1 << 14
ENCODING_SAMPLE = 1 << 10
NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet",
    rb"BZh\d1AY": "compressed by bzip2",
    rb"\xfd7zXZ": "compressed by xz",
    rb"\x28\xb5\x2f\xfd": "compressed by zstd",
    rb"PAR1\x15": "a Parquet file",
    rb"(?s).{0,7}\0": "binary",
}


class Part:
    """One file of a data set. It is decompressed, and converted from UTF-16, as it is read."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size
        with open(path, "rb") as file:
            self.compressed = file.read(2) == b"\x1f\x8b"
            # Enough to tell files apart without every rank reading all of a large one.
            self.fingerprint = [self.size, 0]
            for at in (*range(0, self.size, max(self.size // 64, SAMPLE)), self.size - SAMPLE):
                file.seek(max(at, 0))
                self.fingerprint[1] = zlib.crc32(file.read(SAMPLE), self.fingerprint[1])
        first = next(self._raw(0, ENCODING_SAMPLE), b"")
        self._encoding, self._skip = wide_encoding(first), 3 * first.startswith(codecs.BOM_UTF8)
        for pattern, what in NOT_TEXT.items():
            if re.match(pattern, first) and not (self._encoding and what == "binary"):
                raise ValueError(f"{path} is {what}. Unpack it or save it as text, or as .gz.")
        if not first:
            self.size = 0
        elif not self.compressed:
            self.size = sum(map(len, self.blocks(0))) if self._encoding else self.size - self._skip

    def _raw(self, start: int, size: int = BLOCK) -> Generator[bytes, None, None]:
        try:
            with gzip.open(self.path) if self.compressed else open(self.path, "rb") as file:
                file.seek(start)
                while block := file.read(size):
                    yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.path} is damaged or cut short: {error}") from None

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
            raise ValueError(f"{self.path} starts as {self._encoding}, but {error}") from None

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


def find(paths: Paths) -> list[Part]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if "" in given:
        raise FileNotFoundError("The path is empty.")
    files = [file for path in given for file in _files(Path(os.path.expanduser(path)))]
    if not files:
        raise FileNotFoundError(f"There are no data files in {paths}.")
    return [Part(file) for file in files]


def check_same(comm: pc.Communicator, parts: list[Part]) -> None:
    """Raises MismatchError unless all ranks see the same contents. The names may differ."""
    own = [(ascii(str(part.path)), part.fingerprint) for part in parts]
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
