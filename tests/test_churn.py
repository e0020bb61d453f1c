"""The short, seeded forms of bench/churn.py and of the elastic trials of bench/faults.py."""

import re
import sys

import pytest

from tests import hosts
from tests.processes import ROOT, run

pytestmark = pytest.mark.heavy


def test_every_step_is_right_under_churn_on_one_host_and_on_three():
    with hosts.network(1):  # which skips where there are no namespaces
        pass
    command = [ROOT / "bench" / "churn.py", "--seconds", 10, "--seed", 1, "--no-targets"]
    output = run([sys.executable, *command], timeout=150).stdout
    assert (
        len(re.findall(r"(?m)^\d hosts?: [\d,]+ steps were right; .*\d (kill|stop)", output)) == 2
    )


def test_each_elastic_fault():
    faults = "respawn,wipeout,arrival,admission,stranger,restart,freeze"
    command = [ROOT / "bench" / "faults.py", "--trials", 7, "--faults", faults]
    assert "7 of 7 trials were clean" in run([sys.executable, *command], timeout=150).stdout
