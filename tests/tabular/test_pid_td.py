from pathlib import Path

import numpy as np
import pytest
from conftest import run_expecting_error, run_expecting_success
from slow_cases import mark_slow

from cpid.runs.run_directory import RunDirectory
from cpid.tabular.learning import pid_td
from cpid.tabular.mdp import examples

pytestmark = pytest.mark.usefixtures("skip_run_plot")


def run_reference_pid_td(samples, action_count, discount, gains, alpha, beta, eta, epsilon, schedules):
    x, z, w, old_x, old_z, old_w, s = np.zeros((7, 6, action_count))
    visit_counts, gains = np.zeros(6), np.array(gains, dtype=float)
    for state, action, successor, reward in samples:
        i = state, action
        delta, old_delta = (reward + discount * table[successor].max() - table[i] for table in (x, old_x))
        s[i] = (s[i] + old_delta**2) / 2
        gains += (
            eta
            * delta
            / (s[i] + epsilon)
            * np.array([old_delta, beta * old_z[i] + alpha * old_delta, old_x[i] - old_w[i]])
        )
        old_x[i], old_z[i], old_w[i] = x[i], z[i], w[i]
        visit_counts[state] += 1
        rates, u = np.minimum(schedules[:, 0], schedules[:, 1] / (visit_counts[state] + 1)), beta * z[i] + alpha * delta
        x[i], z[i], w[i] = [x[i], z[i], w[i]] + rates * [gains @ [delta, u, x[i] - w[i]], u - z[i], x[i] - w[i]]
    return x.ravel(), gains


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize(("gains", "eta"), [((1, 0, 0), 0.0), ((1.1, 0.3, 0.2), 0.0), ((1, 0, 0), 1e-3)])
def test_kernel_matches_numpy_reference(control, gains, eta):
    mdp = examples.make_chain_walk(6, reward_on_arrival=True)
    transitions, probabilities = pid_td.list_transitions(mdp, None if control else np.tile([0.3, 0.7], 6))
    samples = np.random.default_rng(0).choice(len(probabilities), (1, 800), p=probabilities).astype(np.uint32)
    action_count = 1 + control
    hyperparameters = pid_td.TdHyperparameters(0.9, 0.3, 0.6, eta, 0.1, np.array([[0.5, 20], [0.25, 10], [0.1, 5]]))
    tables, final_gains = np.zeros((1, 7, 6 * action_count)), np.array([gains], dtype=float)
    pair_offsets = np.arange(0, 6 * action_count + 1, action_count, dtype=np.uint32)
    pid_td.apply_updates(
        samples, transitions, pair_offsets, hyperparameters, tables, np.zeros((1, 6)), final_gains, 0, 1
    )

    state, entry, successor, reward = (column[samples[0]] for column in transitions)
    expected = run_reference_pid_td(
        zip(state, entry % action_count, successor, reward, strict=True), action_count, 0.9, gains, *hyperparameters[1:]
    )
    assert tables[0, pid_td.X] == pytest.approx(expected[0], abs=1e-12)
    assert final_gains[0] == pytest.approx(expected[1], abs=1e-12)
    assert set(reward) == {-1, 0, 1}


def run_and_read_metrics(*arguments, run_directory="run"):
    run_expecting_success(*arguments, f"hydra.run.dir={run_directory}")
    return RunDirectory(Path(run_directory)).read_metrics().drop(columns="seconds")


@pytest.mark.parametrize("algo", ["q_learning", *mark_slow("td")])
def test_unit_gains_match_plain_method_and_converge(algo):
    settings = ("env=CliffWalk", "discount=0.9", "algo.runs=3", "total_steps=3e5", "algo.value_rate=[1,30]")
    plain = run_and_read_metrics(f"algo={algo}", *settings)
    assert plain.equals(
        run_and_read_metrics(f"algo=pid_{algo}", "kp=1", "ki=0", "kd=0", *settings, run_directory="pid")
    )
    assert plain["relative_error"].iloc[0] == 1
    assert plain["relative_error"].iloc[-1] < 0.03


@pytest.mark.parametrize(
    "env", ["env=CliffWalk", *mark_slow("env.forward=0.2 env.backward=0.7 env.reward_on_arrival=true")]
)
def test_default_pid_td_has_lower_error_than_td(env):
    plain, pid = (
        run_and_read_metrics(f"algo={algo}", *env.split(), run_directory=algo).iloc[-1] for algo in ("td", "pid_td")
    )
    assert pid["error"] < 0.75 * plain["error"]
    assert pid["relative_error"] < 0.75 * plain["relative_error"]


def test_tuned_defaults_do_not_apply_to_modified_mdp():
    # Chain Walk's negative ki suits only rewards that sum to zero.
    assert run_and_read_metrics("algo=pid_td", "env.rewards={10:1}", "algo.runs=4")["relative_error"].iloc[-1] < 0.1


def test_resumed_run_matches_uninterrupted_run():
    settings = ("algo=pid_q_learning", "algo.log_every=100", "algo.eta=1e-4")
    uninterrupted = run_and_read_metrics(*settings, "total_steps=2000", run_directory="whole")
    run_and_read_metrics(*settings, "total_steps=700")
    run_expecting_success("resume=run", "total_steps=2000")
    assert RunDirectory(Path("run")).read_metrics().drop(columns="seconds").equals(uninterrupted)
    assert uninterrupted["kp"].iloc[-1] != 1


def test_divergence_status_and_invalid_settings():
    assert len(run_and_read_metrics("algo=pid_td", "kp=50")) < 20
    assert RunDirectory(Path("run")).read_status() == "diverged"
    assert "try algo=q_learning" in run_expecting_error("algo=td", "task=control")
    assert "try fixed or adaptive" in run_expecting_error("algo=pid_td", "gains=auto")
