"""Forwards a rank's output in whole lines, so that the lines of different ranks do not mix."""

import codecs
import os
import sys
import time
from collections.abc import Callable

from pycollective._errors import writing

PARTIAL_LINE_SECONDS = 0.5  # after this, a terminal is shown an unfinished line, such as a prompt
LINE_LIMIT = 1 << 20


class LineRelay:
    def __init__(self, stream: str, prefix: str, broken: Callable[[OSError], None]) -> None:
        """`broken` is called when the stream takes no more: a closed pipe, or a full disk."""
        self._stream, self._prefix, self._broken = stream, prefix.encode(), broken
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_terminal = os.isatty(1 if stream == "stdout" else 2)
        self._pending = b""
        self._since = 0.0
        self._at_line_start = True

    def feed(self, data: bytes) -> None:
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            self._write(self._pending + data[:end])
            self._pending = b""
        if not self._pending:
            self._since = time.monotonic()
        self._pending += data[end:]

    def flush(self, finished: bool = False) -> None:
        overdue = self._is_terminal and time.monotonic() > self._since + PARTIAL_LINE_SECONDS
        if self._pending and (finished or overdue or len(self._pending) > LINE_LIMIT):
            self._write(self._pending)
            self._pending = b""

    def _write(self, data: bytes) -> None:
        if self._prefix:
            lines = data.splitlines(keepends=True)
            data = self._prefix * self._at_line_start + self._prefix.join(lines)
            self._at_line_start = data.endswith((b"\n", b"\r"))
        stream = getattr(sys, self._stream)  # a notebook or a test may have replaced it
        try:
            with writing("standard output" if self._stream == "stdout" else "standard error"):
                if stream is getattr(sys, f"__{self._stream}__") and stream is not None:
                    stream.flush()
                    stream.buffer.write(data)
                    stream.buffer.flush()
                elif stream is not None:
                    stream.write(self._decoder.decode(data))
                    stream.flush()
        except OSError as error:
            self._broken(error)
