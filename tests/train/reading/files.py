"""Writes the files that the reader's tests read."""


def table(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def write(path, content):
    """Writes text or bytes, or a dict of them as a folder."""
    if isinstance(content, dict):
        path.mkdir()
        for name, part in content.items():
            write(path / name, part)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
