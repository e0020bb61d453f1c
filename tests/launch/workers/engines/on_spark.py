import concurrent.futures
import time

import pandas as pd
import psutil
import pytest
from pyspark import BarrierTaskContext

import pycollective as pc
from pycollective import spark
from tests.processes import ROOT
from tests.test_examples import blocks


def test_an_rdd_with_a_broadcast_and_an_empty_partition(session):
    context = session.sparkContext
    scale = context.broadcast(10)
    rdd = context.parallelize(range(9), 3).filter(lambda n: n // 3 != 1)

    def rank(comm, rows, offset):
        total = comm.allreduce(sum(rows)) * scale.value + offset
        return BarrierTaskContext.get().partitionId(), rows, total

    assert spark.map_shards(rank, rdd, (1,)) == [
        (0, [0, 1, 2], 241),
        (1, [], 241),
        (2, [6, 7, 8], 241),
    ]


def test_a_dataframe_of_several_batches_and_an_empty_partition(session):
    frame = session.range(0, 45_000, 1, 3).selectExpr("id", "id / 2 as half").where("id >= 15000")

    def rank(comm, rows):
        rows.loc[rows["id"] < 0, "half"] = 0.0
        return rows, comm.allreduce(len(rows))

    parts, counts = zip(*spark.map_shards(rank, frame), strict=True)
    assert counts == (30_000,) * 3 and parts[0].empty
    assert parts[0].dtypes.equals(parts[1].dtypes)
    expected = pd.DataFrame({"id": range(15_000, 45_000)}).eval("half = id / 2")
    pd.testing.assert_frame_equal(pd.concat(parts, ignore_index=True), expected)

    def fail(comm, rows):
        raise KeyError(comm.allreduce(len(rows)))

    with pytest.raises(KeyError, match="30000"):
        spark.map_shards(fail, frame.repartition(2))


def test_a_failure_in_the_data_is_that_ranks_own(session):
    rdd = session.sparkContext.parallelize([1, 0], 2).map(lambda n: 1 / n)
    with pytest.raises(ZeroDivisionError) as caught:
        spark.map_shards(lambda comm, rows: comm.barrier(), rdd)
    assert "on rank 1" in str(caught.value.__cause__)


def test_data_that_cannot_be_used(session):
    context = session.sparkContext
    with pytest.raises(pc.CollectiveError, match=r"needs 9 .* has 4.*repartition"):
        spark.map_shards(print, context.parallelize(range(9), 9))
    with pytest.raises(ValueError, match=r"coalesce.*repartition"):
        spark.map_shards(print, context.parallelize(range(9), 9).coalesce(2))
    with pytest.raises(ValueError, match="no partitions"):
        spark.map_shards(print, context.emptyRDD())
    with pytest.raises(TypeError, match="RDD or DataFrame, not list"):
        spark.map_shards(print, [1, 2])


def test_busy_slots(session, tmp_path, until):
    def hold(_):
        (tmp_path / "held").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.05)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(session.sparkContext.parallelize([0], 1).foreach, hold)
        try:
            until((tmp_path / "held").exists)
            with pytest.raises(pc.CollectiveError, match=r"other work still held them after 0.5 s"):
                spark.run(print, 4, join_timeout=0.5)
        finally:
            (tmp_path / "go").touch()


def test_a_dead_executor_is_replaced_for_the_next_call(session):
    def rank(comm):
        comm.barrier()
        if comm.rank == 3:
            parents = psutil.Process().parents()
            next(one for one in parents if "CoarseGrainedExecutor" in str(one.cmdline())).kill()
        while True:
            comm.barrier()
            time.sleep(0.05)

    with pytest.raises(pc.PeerError, match="died"):
        spark.run(rank, 4)
    assert spark.run(lambda comm: comm.allreduce(1), 4) == [4] * 4


def test_the_manual(session):
    exec("\n".join(blocks(ROOT / "docs/systems/spark.md")), {"__name__": "__main__"})
