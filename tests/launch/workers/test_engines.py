"""Spark, Ray and Dask. The checks in engines/ run in a driver on one host of a real cluster."""

import re
import sys
from pathlib import Path

import pytest

from tests.launch.workers.clusters import cluster_of
from tests.processes import run

PACKAGES = {"spark": ["pyspark", "py4j"], "ray": ["ray"], "dask": ["dask", "distributed"]}


def test_a_missing_extra_says_how_to_install_it():
    code = f"""
import importlib, sys
import pycollective
packages = {PACKAGES}
assert not {{name for names in packages.values() for name in names}} & set(sys.modules)
for engine, names in packages.items():
    sys.modules.update(dict.fromkeys(names))
    try:
        importlib.import_module("pycollective." + engine)
    except ModuleNotFoundError as error:
        print(error)
"""
    lines = run([sys.executable, "-c", code]).stdout.splitlines()
    assert [line.partition(": ")[2] for line in lines] == [
        f"pip install {' '.join(names)}" for names in PACKAGES.values()
    ]


@pytest.mark.heavy
@pytest.mark.timeout(1000)
@pytest.mark.parametrize("engine", PACKAGES)
def test_on_a_cluster(engine):
    checks = [
        Path(__file__).with_name("engines") / f"{name}.py" for name in ("any", f"on_{engine}")
    ]
    options = ["-q", "--tb=short", "--color=no", "-p", "no:cacheprovider", "--durations=8"]
    with cluster_of(engine) as cluster:
        command = [*cluster.machines[0].prefix, sys.executable, "-m", "pytest", *options, *checks]
        env = {**cluster.env, "ENGINE": engine, "PYCOLLECTIVE_JOIN_TIMEOUT": "170"}
        result = run(command, env, timeout=800, check=False, cwd=cluster.folder)
        print(result.stdout, result.stderr)
        assert result.returncode == 0, cluster.logs()
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 15
