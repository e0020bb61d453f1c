import json

import pytest

from pycollective._cli import main


@pytest.fixture
def here(capsys):
    """Runs a command in this process, as one rank."""

    def command(*words, status=0):
        words = [*map(str, words), *["-n", "1"] * (words[0] == "train")]
        found = main(words)
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else json.loads(out) if "--json" in words else out.splitlines()

    return command
