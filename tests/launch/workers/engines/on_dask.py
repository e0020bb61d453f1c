import concurrent.futures
import os
import time

import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import pycollective as pc
from pycollective.dask import _tasks, map_shards, run
from tests.processes import ROOT
from tests.test_examples import blocks


def test_arrays_come_in_row_order_with_one_rank_a_worker(session):
    X, y = np.arange(120.0).reshape(20, 6), np.arange(20)
    held = da.from_array(X, chunks=(3, 4)).persist()

    def rank(comm, rows, offset):
        mine = rows[0].copy(), rows[1]
        rows[0][:] = 0
        return distributed.get_worker().address, mine, comm.allreduce(len(rows[1])) + offset

    workers, parts, counts = zip(*map_shards(rank, (held, da.from_array(y, 7)), (1,)), strict=True)
    assert len(set(workers)) == 4 and counts == (21,) * 4
    for expected, pieces in zip((X, y), zip(*parts, strict=True), strict=True):
        np.testing.assert_array_equal(np.concatenate(pieces), expected)
    np.testing.assert_array_equal(held.compute(), X)


def test_ranks_go_to_their_rows_and_leave_them_unchanged(session):
    homes = sorted(session.nthreads())[:1:-1]
    held = [session.submit(np.full, 5, n, workers=[home]) for n, home in enumerate(homes)]
    array = da.concatenate([da.from_delayed(one, (5,), int) for one in held])

    def rank(comm, rows):
        rows += 1
        return distributed.get_worker().address

    assert map_shards(rank, array) == homes
    assert array.sum().compute() == 5


def test_an_argument_that_is_a_future_arrives_as_a_copy_of_its_value(session):
    def rank(comm, before, value):
        value += before
        return value.sum()

    held = session.submit(np.ones, 3)
    assert run(rank, 4, (1, held)) == [6] * 4 and held.result().sum() == 3
    with pytest.raises(ZeroDivisionError):
        run(rank, 2, (1, session.submit(divmod, 1, 0)))
    for nested in [held], {"all": (held,)}:
        with pytest.raises(TypeError, match="future must be an item of args itself"):
            run(rank, 2, (1, nested))


def test_dataframes_and_sparse_arrays(session):
    table = pd.DataFrame({"n": range(30), "kind": pd.Categorical(list("abc") * 10)})
    frame = dd.from_pandas(table, npartitions=6)
    parts = map_shards(lambda comm, rows: rows, frame[frame["n"] >= 10])
    assert parts[0].empty
    pd.testing.assert_frame_equal(pd.concat(parts), table[10:], check_categorical=False)
    pair = frame[["n"]].to_dask_array(), frame["n"]  # chunks of unknown size, beside a series
    assert map_shards(lambda comm, rows: comm.allreduce(rows[1] @ rows[0][:, 0]), pair)[0] == 8555

    sparse = da.from_array(np.eye(12), (2, 12)).map_blocks(scipy.sparse.csr_matrix)
    parts = map_shards(lambda comm, rows: rows, sparse)
    np.testing.assert_array_equal(scipy.sparse.vstack(parts).toarray(), np.eye(12))


def numbered():
    table = pd.DataFrame({name: np.arange(800.0) for name in "abcdey"})
    return dd.from_pandas(table.assign(k=np.arange(800) % 13), npartitions=8)


def assert_paired(X, y):
    parts = map_shards(lambda comm, rows: (np.asarray(rows[0])[:, 0], np.asarray(rows[1])), (X, y))
    first, second = map(np.concatenate, zip(*parts, strict=True))
    np.testing.assert_array_equal(first, second)
    assert sorted(first) == list(range(800))


def test_columns_of_a_shuffled_frame_stay_paired(session):
    frame = numbered().shuffle("k", shuffle_method="tasks")
    assert_paired(frame[["a"]].to_dask_array(), frame.y)
    frame = numbered().shuffle("k", shuffle_method="disk", ignore_index=True)
    assert_paired(frame[["a"]], frame.y)
    array = frame[["a", "y"]].to_dask_array()
    assert_paired(array[:, :1], array[:, 1])
    for y in frame.y, frame.y.to_dask_array():
        with pytest.raises(ValueError, match="its own shuffle"):
            map_shards(print, (frame[["a"]].to_dask_array(), y))
    held = frame.persist()
    assert_paired(held[["a"]].to_dask_array(), held.y)


def test_columns_of_a_parquet_frame_stay_paired(session, tmp_path):
    numbered().to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    for X in frame.drop(columns="y"), frame[["a"]]:
        assert_paired(X, frame.y)
        assert_paired(*(one.to_dask_array().compute_chunk_sizes() for one in (X, frame.y)))
    assert_paired(frame.to_dask_array(), frame.y)
    assert_paired(frame[["a"]].to_dask_array(), frame.y)
    with pytest.raises(ValueError, match="indexes differ"):
        map_shards(print, (frame, frame.y.map_partitions(lambda part: part.iloc[::-1])))


def test_scattered_data_dies_with_a_worker_and_the_next_job_waits_for_another(session, engine):
    def rank(comm, rows, value):
        if distributed.get_worker().address == home:
            os._exit(1)
        comm.barrier()

    session.wait_for_workers(4, timeout=120)
    array, home = da.ones(8, chunks=1), min(session.nthreads())
    with pytest.raises(pc.PeerError, match=f"died with its Dask worker, {home}"):
        map_shards(rank, array, (session.scatter(1.5, workers=[home]),))
    assert map_shards(lambda comm, rows: comm.size, array) == [4] * 4


def test_data_that_cannot_be_used(session):
    with pytest.raises(TypeError, match=r"array or dataframe.*not ndarray"):
        map_shards(print, np.ones(3))
    with pytest.raises(ValueError, match="2 and 3 partitions"):
        map_shards(print, (da.ones(4, chunks=2), da.ones(6, chunks=2)))
    with pytest.raises(ValueError, match="a partition has 2 and 3"):
        map_shards(print, (da.ones(4, chunks=2), da.ones(6, chunks=3)))
    with pytest.raises(ZeroDivisionError):
        map_shards(print, da.ones(4, chunks=2).map_blocks(lambda x: 1 / 0, dtype=float))


def test_a_task_that_is_run_again_cannot_rejoin(session, tmp_path):
    def rank(comm):
        with open(tmp_path / "starts", "a") as starts:
            print(comm.rank, file=starts)
        comm.barrier()
        worker = distributed.get_worker()
        if comm.rank == 1:  # what Dask would do, while the job is still running
            spec = worker.state.tasks[worker.get_current_task()].run_spec
            with pytest.raises(pc.PeerError, match="cannot rejoin"):
                spec({key: worker.data[key] for key in spec.dependencies})
        return comm.allreduce(1)

    assert run(rank, 2) == [2, 2]
    assert sorted((tmp_path / "starts").read_text().split()) == ["0", "1"]


def test_busy_workers(session, tmp_path, until):
    def hold():
        (tmp_path / "held").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.05)

    other = session.submit(hold)
    try:
        until((tmp_path / "held").exists)
        assert run(lambda comm: comm.size, 3) == [3] * 3
        with pytest.raises(pc.CollectiveError, match="other work still held them after 2 s"):
            run(print, 4, join_timeout=2)
    finally:
        (tmp_path / "go").touch()
    other.result()


def test_workers_that_are_threads_of_one_process(session, monkeypatch):
    def rank(comm):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert "cannot tell which job" in str(pool.submit(pc.init).exception())
        sub = comm.split(comm.rank % 2)
        if comm.rank == 1:  # it ends first, which must not close the others' communicators
            return pc.init() is comm, 0
        time.sleep(0.2)
        return pc.init() is comm, sub.allreduce(np.ones(100_000)).sum()

    # Dask names such workers by an address, which it would find by a route to an outside one.
    monkeypatch.setattr(distributed.comm.inproc.global_manager, "_ip", "127.0.0.1")
    options = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=3, processes=False, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        assert run(rank, 3, client=client) == [(True, 200_000), (True, 0), (True, 200_000)]
    assert not pc._comm.lifecycle._open and pc.init().size == 1


def test_nothing_is_left_on_the_cluster(session, until):
    def ours(dask_scheduler):
        return [key for key in dask_scheduler.tasks if str(key).startswith(("pycoll", "bytes"))]

    until(lambda: not session.run_on_scheduler(ours))
    until(lambda: not any(session.run(lambda: len(_tasks._worker_ranks)).values()))


def test_the_manual(session):
    exec("\n".join(blocks(ROOT / "docs/systems/dask.md")), {"__name__": "__main__"})
