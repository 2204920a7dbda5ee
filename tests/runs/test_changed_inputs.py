"""A run whose input file or Python object has changed is never resumed or reused."""

from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import yaml
from conftest import CUSTOM_ENV_RUN, TINY_RUN, read_files, run_expecting_error, run_expecting_success
from known_envs import ScriptedEnv

import cpid
from cpid import api
from cpid.cli import sweeps
from cpid.runs.run_directory import RunDirectory
from cpid.runs.sweep import Sweep

pytestmark = pytest.mark.usefixtures("run_sweeps_in_process")
MDP = "algo=vi", "env=MdpFile", "env.path=mdp.csv", "discount=0.5"
SWEEP = "-m", *MDP, "hydra.sweep.dir=sweep"
CHANGED = "mdp.csv have changed since"


def write_mdp(reward):
    Path("mdp.csv").write_text(f"state,action,next_state,probability,reward\n0,0,0,1,{reward}\n")


def read_value(path):
    return pytest.approx(pd.read_csv(Path(path, "solution.csv"))["value"][0], abs=1e-4)


def make_priced_env(prices):
    return ScriptedEnv(lambda env, _: (0, prices[0], env.episode_step == 5))


def test_changed_file_is_rejected_by_train_and_resume():
    train = partial(cpid.train, "MdpFile", "vi", overrides=MDP[2:], folder="run")
    write_mdp(1)
    train()
    before = read_files("run")
    write_mdp(9)
    with pytest.raises(ValueError, match=CHANGED):
        train()
    assert CHANGED in run_expecting_error("resume=run")
    assert CHANGED in run_expecting_error("resume=run", "max_iterations=2e5")
    Path("mdp.csv").unlink()
    run_expecting_success("resume=run")
    assert "mdp.csv" in run_expecting_error("resume=run", "max_iterations=2e5")
    write_mdp(1)
    assert train().policy["value"][0] == read_value("run") == 2
    assert read_files("run") == before


def test_repeated_run_recomputes_digests():
    write_mdp(1)
    run_expecting_success(*MDP, "hydra.run.dir=first")
    write_mdp(9)
    run_expecting_success("-cd", "first", "-cn", "config", "hydra.run.dir=second")
    run_expecting_success("resume=second")
    first, second = (RunDirectory(Path(name)).read_config()["input_digests"] for name in ("first", "second"))
    assert first["env.path"] != second["env.path"] and read_value("second") == 18
    assert "computed from the run's inputs" in run_expecting_error(*MDP, "input_digests.x=1")


def test_sweep_adds_jobs_for_changed_file():
    write_mdp(1)
    run_expecting_success(*SWEEP, "seed=0,1")
    write_mdp(9)
    assert CHANGED in run_expecting_error("resume=sweep")
    for _ in range(2):
        run_expecting_success(*SWEEP, "seed=0,1")
    run_expecting_success("resume=sweep")
    assert [read_value(job.path) for job in Sweep.read(Path("sweep")).list_run_directories()] == [2, 2, 18, 18]


def test_sweep_without_digests_gains_no_duplicates():
    write_mdp(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweeps, "compute_file_digests", lambda *_: {})
        run_expecting_success(*SWEEP, "seed=0,1")
    assert "input_digests" not in yaml.safe_load(Path("sweep/seed=0/config.yaml").read_text())
    run_expecting_success(*SWEEP, "seed=0,1,2")
    assert list(Sweep.read(Path("sweep")).jobs) == ["seed=0", "seed=1", "seed=2"]


def test_job_that_starts_after_change_fails(monkeypatch):
    def run_jobs(path, pending, job_count):
        api.execute_job(pending[0], 1)
        write_mdp(9)
        api.execute_job(pending[1], 1)

    monkeypatch.setattr(sweeps, "_supervise_launcher", run_jobs)
    write_mdp(1)
    assert CHANGED in run_expecting_error(*SWEEP, "seed=0,1")
    assert not Path("sweep/seed=1/solution.csv").exists()


def test_changed_init_policy_is_rejected_only_where_it_would_be_used():
    run_expecting_success(*CUSTOM_ENV_RUN, "hydra.run.dir=source")
    train = partial(cpid.train, "Gym", overrides=CUSTOM_ENV_RUN[1:], init="source", folder="run")
    train()
    (unstarted := RunDirectory(Path("unstarted"))).create(RunDirectory(Path("run")).read_config())
    run_expecting_success("resume=source", "total_steps=320")
    with pytest.raises(ValueError, match="source have changed since"):
        train()
    assert "source have changed since" in run_expecting_error(f"resume={unstarted.path}")
    run_expecting_success("resume=run", "total_steps=320")


def test_changed_python_object_is_rejected():
    train = partial(cpid.train, overrides=TINY_RUN[:-1], total_steps=80, folder="run")
    assert train(partial(make_priced_env, prices=[0.1])).summary["cost"] == pytest.approx(0.5)
    before = read_files("run")
    with pytest.raises(ValueError, match=r"env\.function differs from the object"):
        train(partial(make_priced_env, prices=[9.0]))
    assert read_files("run") == before
    assert len(train(partial(make_priced_env, prices=[0.1]), total_steps=160).metrics) == 2


def test_factory_with_mutable_state_resumes_only_from_its_initial_state():
    created_envs = []

    def make_env():
        created_envs.append(make_priced_env([0.1]))
        return created_envs[-1]

    train = partial(cpid.train, make_env, overrides=TINY_RUN[:-1], folder="run")
    train(total_steps=80)
    with pytest.raises(ValueError, match="restore the initial state or resume in a new process"):
        train(total_steps=160)
    created_envs.clear()
    assert len(train(total_steps=160).metrics) == 2


def test_unhashable_factory_trains_but_does_not_resume():
    prices = (0.1 for _ in range(1000))
    train = partial(cpid.train, lambda: make_priced_env([next(prices)]), overrides=TINY_RUN, folder="run")
    train()
    with pytest.raises(ValueError, match="cannot be hashed"):
        train()
