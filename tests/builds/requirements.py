"""Prints the requirements in pyproject.toml: the package's own, and those of the named extras.

python tests/builds/requirements.py [--oldest] [EXTRA ...]

The name "build" stands for what compiling needs, which is then printed alone. With --oldest, each
lower bound is printed as the only version allowed.
"""

import re
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

SETTINGS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
EXTRAS = SETTINGS["project"]["optional-dependencies"]


def of_extra(name):
    for requirement in EXTRAS[name]:
        if own := re.fullmatch(r"pycollective\[(.*)\]", requirement):
            for inner in own[1].split(","):
                yield from of_extra(inner)
        else:
            yield requirement


def requirements(names, oldest=False):
    if names == ["build"]:
        found = SETTINGS["build-system"]["requires"]
    else:
        found = SETTINGS["project"]["dependencies"] + [r for name in names for r in of_extra(name)]
    return sorted({one.replace(">=", "==") if oldest else one for one in found})


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if word != "--oldest"]
    print(*requirements(names, "--oldest" in sys.argv), sep="\n")
