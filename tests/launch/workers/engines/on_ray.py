import gc
import threading

import numpy as np
import pytest
import ray

import pycollective as pc
import pycollective.ray
from tests.processes import ROOT
from tests.test_examples import blocks


def test_resources_references_and_leaving_nothing(session, until):
    total = ray.remote(num_cpus=0)(lambda shard: shard.sum())

    def rank(comm, shards):
        with_thread = []
        thread = threading.Thread(target=lambda: with_thread.append(pc.init() is comm))
        thread.start()
        thread.join()
        context = ray.get_runtime_context()
        place = ray.util.get_node_ip_address(), context.get_placement_group_id() is not None
        own = ray.get(total.remote(shards[comm.rank]))
        return place, comm.transport, with_thread, comm.allreduce(own)

    shards = [ray.put(np.full(100_000, n)) for n in (1, 2)]
    names = {shard.hex() for shard in shards}
    results = pycollective.ray.run(rank, 2, (shards,), resources={"10.77.0.2": 1})
    assert results == [(("10.77.0.2", True), "shm", [True], 300_000)] * 2

    del shards
    gc.collect()
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts
    until(lambda: not names & {key if isinstance(key, str) else key.hex() for key in counts()})
    until(lambda: ray.available_resources().get("CPU") == 4)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.parametrize(
    ("resources", "kind", "text"),
    [
        ({"CPU": 3}, pc.CollectiveError, "have 0"),  # there are four, but not on one node
        ({"GPU": 1}, pc.CollectiveError, "have 0"),
        ({"CPU": -1}, ValueError, "0 or more"),
        ({"CPU": 0}, ValueError, "one resource"),
        (2, TypeError, "must be a dict"),
    ],
)
def test_resources_that_cannot_be_had(session, resources, kind, text):
    with pytest.raises(kind, match=text):
        pycollective.ray.run(print, 1, resources=resources)


def test_busy_slots(session):
    other = ray.util.placement_group([{"CPU": 1}])
    try:
        assert other.wait(120)
        with pytest.raises(pc.CollectiveError, match="other work still held them after 1 s"):
            pycollective.ray.run(print, 4, join_timeout=1)
    finally:
        ray.util.remove_placement_group(other)


def test_the_manual(session):
    exec("\n".join(blocks(ROOT / "docs/systems/ray.md")), {"__name__": "__main__"})
