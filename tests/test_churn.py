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
    assert len(re.findall(r"(?m)^\d hosts?: [\d,]+ steps were right; arrival ×\d", output)) == 2


def test_the_faults_after_the_first_ten():
    """tests/comm/test_recovery.py runs those."""
    command = [ROOT / "bench" / "faults.py", "--trials", 3, "--seed", 10]
    assert "3 of 3 trials were clean" in run([sys.executable, *command], timeout=150).stdout
