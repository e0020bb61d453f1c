"""These checks run under test_engines.py, which starts the cluster and names it in ENGINE."""

import importlib
import os
import time

import pytest

from pycollective._launch.workers import driver


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(name="until")
def until_fixture():
    return until


@pytest.fixture(scope="session")
def session():
    """The engine's own handle on the cluster, once all four slots are there."""
    if os.environ["ENGINE"] == "spark":
        from pyspark.sql import SparkSession

        with SparkSession.builder.master(os.environ["ENGINE_ADDRESS"]).getOrCreate() as spark:
            until(lambda: spark.sparkContext._jsc.sc().defaultParallelism() == 4)
            yield spark
    elif os.environ["ENGINE"] == "ray":
        import ray

        ray.init()
        until(lambda: ray.cluster_resources().get("CPU") == 4)
        yield ray
        ray.shutdown()
    else:
        from distributed import Client

        with Client(timeout=120) as client:
            client.wait_for_workers(4, timeout=120)
            yield client


@pytest.fixture(scope="session")
def engine(session):
    driver.REPLACEMENT_SECONDS = 170  # the machine may be loaded
    return importlib.import_module(f"pycollective.{os.environ['ENGINE']}")
