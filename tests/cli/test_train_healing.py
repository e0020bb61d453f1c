"""`pycollective train`, the parameter server and an example, while ranks are lost and added."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification

from pycollective import train
from tests.processes import CLI, ROOT, free_address, launcher, run, script, started
from tests.test_examples import blocks

X, Y = make_classification(2000, 10, n_informative=6, random_state=0)
# The command, with `strike` called after each iteration.
COMMAND = """
from pycollective._cli import main
from pycollective.train._storage.memory import Memory

def save(self, record, last, save=Memory.save):
    save(self, record, last)
    strike(self._comm, record()[0]["iteration"], lambda: save(self, record, True))

def die_once(name):
    if not os.path.exists(name):
        open(name, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

def strike(comm, iteration, commit):
{}

Memory.save = save
sys.exit(main(sys.argv[1:]))
"""
RESPAWNING = """
    if iteration == 3 and comm.rank == 0:
        die_once("killed")
    while iteration >= 6 and comm.size < 3:
        time.sleep(0.02)
        commit()
"""


@pytest.fixture
def table(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x").assign(town=np.where(X[:, 0] > 1, "a", "b"), label=Y)
    frame.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


@pytest.mark.parametrize(
    "model",
    [
        ["boosting", "--max-iter", 12, "--max-features", 0.5, "--early-stopping"],
        pytest.param(["logistic", "--tol", 1e-9], marks=pytest.mark.heavy),
        pytest.param(["sgd", "--sync", "stale", "--alpha", 0.01], marks=pytest.mark.heavy),
    ],
    ids=lambda model: model[0],
)
def test_rank_0_is_killed_and_replaced(tmp_path, table, here, model):
    words = ["train", table, "--json", "--test", table, "--model", *model]
    whole = here(*words, "--output", tmp_path / "whole")
    program = script(tmp_path, COMMAND.format(RESPAWNING))
    command = [*launcher("run", 3), "--respawn", 1, program, *words, "--output", "healed"]
    done = run(command, cwd=tmp_path, timeout=150)
    healed = json.loads(done.stdout)
    assert healed["ranks"] == 3 and "2 ranks" in done.stderr and "Traceback" not in done.stderr
    assert done.stderr.count("resumed from memory") >= 1 and "iteration    1 " in done.stderr
    tolerance = {"boosting": 0, "logistic": 1e-9, "sgd": 1e-2}[model[0]]
    assert healed["objective"] == pytest.approx(whole["objective"], rel=tolerance, abs=0)
    if model[0] == "boosting":
        first, second = (train.load(tmp_path / name).to_lightgbm() for name in ("whole", "healed"))
        assert first == second


@pytest.mark.heavy
def test_a_newcomer_without_the_data_leaves_and_the_job_goes_on(tmp_path, table):
    waiting = """
    while iteration >= 3 and not comm.allreduce(os.path.exists("left"), "or"):
        time.sleep(0.02)
        commit()
    """
    program, address = script(tmp_path, COMMAND.format(waiting)), free_address()
    env, command = {"PYCOLLECTIVE_TOKEN": "t"}, [*CLI, "run", "-n", 1]
    first = [*command, "--listen", address, program, "train", table, "--json"]
    with started(first, env, cwd=tmp_path) as job:
        second = [*command, "--join", address, "-m", "pycollective", "train", "absent.csv"]
        done = run(second, env, check=False)
        assert done.returncode == 2 and "cannot join" in done.stderr and "absent.csv" in done.stderr
        (tmp_path / "left").touch()
        out, err = job.communicate(timeout=90)
    assert job.returncode == 0 and json.loads(out)["converged"], err


def test_the_server_of_the_manual_loses_a_rank_between_two_pushes(tmp_path):
    block = next(one for one in blocks(ROOT / "docs" / "parameter-server.md") if "elastic" in one)
    death = "\n                if (comm.size, state.epoch, row) == (3, 2, 20): os._exit(9)"
    block = block.replace("server.clock()", f"server.clock(){death}")
    program = script(tmp_path, f"from pycollective import train\n{block}print(pc.init().size)")
    assert run([*launcher("run", 3), program]).stdout == "2\n2\n"


@pytest.mark.heavy
def test_the_local_sgd_example(tmp_path):
    example = ROOT / "examples" / "local_sgd.py"
    done = run([*launcher("run", 3), "--respawn", 3, example], cwd=tmp_path, timeout=150)
    assert "after 200 rounds" in done.stdout and "killed by signal 9" in done.stderr
    assert (tmp_path / "local_sgd.png").read_bytes().startswith(b"\x89PNG")
