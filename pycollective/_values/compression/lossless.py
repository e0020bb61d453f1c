"""compress="lz4". Messages go in chunks, so that one is compressed while the last is on the wire.

Each chunk is announced by its compressed size (0 if it goes as it is) and the width of the elements
whose bytes were shuffled (1 if they were not).
"""

import itertools

import lz4.block
import numpy as np
from numpy.typing import NDArray

from pycollective import _core

Bytes = NDArray[np.uint8]

CHUNK_BYTES = 256 << 10
SAMPLE_BYTES = 8 << 10
_NOTHING = np.empty(0, np.uint8)


def _squeeze(data: Bytes, width: int) -> bytes:
    if width > 1:
        data, unshuffled = np.empty_like(data), data
        _core.simd_kernels.shuffle(unshuffled, data, width)
    packed: bytes = lz4.block.compress(data, store_size=False)
    return packed


def compress(chunk: Bytes, element_size: int) -> tuple[Bytes, tuple[int, int]]:
    """What to send, and its announcement. An `element_size` of 0 means unknown."""
    if chunk.size < 64:
        return chunk, (0, 1)
    start = max(chunk.size - SAMPLE_BYTES, 0) // 128 * 64
    sample = chunk[start : start + SAMPLE_BYTES]
    widths = (1, element_size) if element_size else (1, 4, 8)
    width = min(widths, key=lambda width: len(_squeeze(sample, width)))
    packed = _squeeze(chunk, width)
    if len(packed) >= chunk.size:
        return chunk, (0, 1)
    return np.frombuffer(packed, np.uint8), (len(packed), width)


def decompress(packed: Bytes, width: int, chunk: Bytes) -> None:
    data = np.frombuffer(lz4.block.decompress(packed, uncompressed_size=chunk.size), np.uint8)
    if width > 1:
        _core.simd_kernels.shuffle(data, chunk, width, True)
    else:
        chunk[:] = data


def exchange(
    engine: _core.Engine, messages: list[tuple[int, bool, list[Bytes]]], element_size: int
) -> None:
    """Sends or fills the buffers of each (peer, sending, buffers)."""
    queues = [
        [
            (peer, sending, buffer[start : start + CHUNK_BYTES])
            for buffer in buffers
            for start in range(0, buffer.size, CHUNK_BYTES)
        ]
        or [(peer, sending, _NOTHING)]
        for peer, sending, buffers in messages
    ]
    for row in itertools.zip_longest(*queues):
        _exchange_chunks(engine, [move for move in row if move], element_size)


def _exchange_chunks(
    engine: _core.Engine, moves: list[tuple[int, bool, Bytes]], element_size: int
) -> None:
    announcements = np.zeros((len(moves), 2), np.uint32)
    bodies = list(moves)
    for i, (peer, sending, chunk) in enumerate(moves):
        if sending:
            body, announcements[i] = compress(chunk, element_size)
            bodies[i] = peer, sending, body
    engine.transfer([(*move[:2], row) for move, row in zip(moves, announcements, strict=True)])

    packed = []
    for i, (peer, sending, chunk) in enumerate(moves):
        size, width = announcements[i].tolist()
        if size and not sending:
            bodies[i] = peer, sending, np.empty(min(size, chunk.size), np.uint8)
            packed.append((bodies[i][2], width, chunk))
    engine.transfer([body for body in bodies if body[2].size])
    for arguments in packed:
        decompress(*arguments)
