"""Recognises text that is saved as UTF-16 or UTF-32."""


def wide_encoding(sample: bytes) -> str | None:
    """Returns the codec for a file that starts with `sample`, or None if ASCII is ASCII in it.

    Text has NUL bytes only in a wide encoding. Without one the library is not asked, since it takes
    some short lines of UTF-8 for UTF-16.
    """
    if b"\0" not in sample:
        return None
    from charset_normalizer import from_bytes  # which takes 25 ms to import

    # Numbers and delimiters are a "mess" by the default threshold, which is for prose.
    allowed = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    match = from_bytes(sample, cp_isolation=allowed, threshold=100).best()
    return match.encoding if match and match.encoding != "utf_8" else None
