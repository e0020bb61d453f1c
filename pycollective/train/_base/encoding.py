"""Recognises text that is saved as UTF-16 or UTF-32."""

import re


def wide_encoding(sample: bytes) -> str | None:
    """Returns the codec for a file that starts with `sample`, or None for 8-bit text or binary.

    Text has NUL bytes only in a wide encoding. Without one the library is not asked, since it takes
    some short lines of UTF-8 for UTF-16.
    """
    if b"\0" not in sample:
        return None
    from charset_normalizer import from_bytes  # which takes 25 ms to import

    allowed = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    for cut in (0, 2):  # the sample may end inside a surrogate pair
        text = sample[: len(sample) // 2 * 2 - cut]
        # The default threshold is for prose, and rejects tables of numbers.
        match = from_bytes(text, cp_isolation=allowed, threshold=100).best()
        decoded = str(match) if match else ""
        if match and (match.bom or ("\0" not in decoded and re.search(r"[0-9\r\n ]", decoded))):
            return None if match.encoding == "utf_8" else match.encoding
    return None
