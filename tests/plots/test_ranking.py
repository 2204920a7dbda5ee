"""`feasible`, `best` and `other_runs` in the results table."""

from pathlib import Path

import pytest
from conftest import run_expecting_success
from fake_runs import get_legend_labels, read_output, run_plot, write_run

import cpid
from cpid.plots import loading, tables

VI = ("algo=vi", "env=Garnet")
MDP_FILE = {"name": "MdpFile", "path": "/data/machine.csv"}


def compute_results(directory="runs"):
    return tables.build_results_table(loading.find_runs([Path(directory)]))


def write_planning_run(name, backups=10, error=1e-7, converged=True, base=VI, **settings):
    write_run(name, base=base, summary={"backups": backups, "error": error, "converged": converged}, **settings)


@pytest.mark.parametrize(
    ("settings", "column"),
    [
        ({"cost_limit": 100}, "cost_limit"),
        ({"total_steps": 60_000}, "total_steps"),
        ({"engine": "official"}, "engine"),
        ({"discount": 0.9}, "discount"),
        ({"init": "/runs/pretrained"}, "init"),
        ({"env": {"name": "SafetyPointGoal1", "hazards": 2}}, "env"),
        ({"algo": {"limit_changes": [[100, 90]]}}, "algo.limit_changes"),
    ],
)
def test_different_problem_or_budget_is_shown_and_ranked_separately(settings, column):
    write_run("a", [1], base=("algo=cpo",))
    write_run("b", [2], base=("algo=p3o",))
    write_run("c", [9], **settings)
    results = compute_results().set_index("algo")
    assert results["best"].to_dict() == {"cpo": False, "p3o": True, "pid_lagrangian": False}
    assert results[column].nunique(dropna=False) == 2


@pytest.mark.parametrize(
    "settings", [{"discount": 0.5}, {"tolerance": 0.1}, {"max_iterations": 5}, {"algo": {"policy": "uniform"}}]
)
def test_different_planning_problem_is_ranked_separately(settings):
    write_planning_run("a", 30, label="A")
    write_planning_run("b", 20, label="B")
    write_planning_run("c", 1, error=0, label="C", **settings)
    assert compute_results()["best"].tolist() == [False, True, False]


@pytest.mark.parametrize("status", ["failed", "running", "interrupted", "missing"])
def test_incomplete_configuration_is_not_ranked(status):
    for seed in range(3):
        write_run(f"a{seed}", [1], kp=0, seed=seed)
        if seed == 0 or status != "missing":
            write_run(f"b{seed}", [9], status if seed else "finished", kp=1, seed=seed)
    assert compute_results()[["best", "other_runs"]].to_numpy().tolist() == [[True, ""], [False, f"2 {status}"]]


def test_configurations_on_different_random_mdps_are_not_ranked():
    for seed, label in enumerate("AB"):
        write_planning_run(label, base=(*VI, f"seed={seed}"), label=label)
    assert compute_results()[["best", "other_runs"]].to_numpy().tolist() == [[False, "1 missing"]] * 2


def test_seeds_on_one_fixed_mdp_are_pooled():
    for seed in (0, 1):
        write_planning_run(str(seed), base=(*VI, "env.seed=0"), seed=seed)
    assert compute_results()["seeds"].tolist() == [2]


def test_default_tolerance_requires_convergence_and_ranks_by_backups():
    write_planning_run("a", 10, error=1e-12, converged=False, label="A")
    write_planning_run("b", 20, error=1e-7, label="B")
    write_planning_run("c", 30, error=1e-8, label="C")
    results = compute_results()
    assert results["feasible"].tolist() == [False, True, True]
    assert results["best"].tolist() == [False, True, False]


def test_fixed_iteration_count_is_ranked_only_at_equal_backups():
    for label, backups, error in (("A", 100, 0.2), ("B", 100, 0.1), ("C", 400, 0.01)):
        write_planning_run(label, backups, error, converged=False, label=label, tolerance=0)
    assert compute_results()["best"].tolist() == [False, True, False]


def test_adaptive_study_is_not_ranked_against_vi():
    study = "env=Garnet", "algo.instances=2"
    write_run("a", base=("algo=vi", *study), summary={"error": 0.2})
    write_run("b", base=("algo=pid_vi", "gains=adaptive", *study), summary={"error": 0.1})
    assert not compute_results()[["feasible", "best"]].any(axis=None)


def test_unconverged_vi_control_is_not_feasible(run_sweeps_in_process):
    run_expecting_success("-m", "experiment=vi_control", "max_iterations=20", "hydra.sweep.dir=runs")
    results = compute_results()
    assert not results["feasible"].any()
    assert results.index[results["best"]].tolist() == [results["error"].idxmin()]
    assert {row[-1] for row in tables.format_results_table(results)[1:]} == {"no", "no (least error)"}


def test_run_without_cost_is_plotted_and_never_feasible():
    for env in ("SafetyPointGoal1", "SafetyCarGoal1"):
        for label in "AB":
            write_run(env + label, cost=None, env={"name": env}, label=label)
    figures = run_plot()
    assert not read_output("results")[["feasible", "best"]].any(axis=None)
    assert "| CarGoal1 | return / cost | 2 / no cost | 2 / no cost |" in Path("runs/figures/tasks.md").read_text()
    assert {name.rpartition("_")[2] for name in figures} == {"tasks", "curves", "control"}
    assert "cost_excess" not in read_output("results")
    assert "cost" not in set(read_output("tasks")["metric"])
    figures["tasks"].draw_without_rendering()


def write_digest_runs(*digests):
    for seed, digest in enumerate(digests):
        settings = {"input_digests": {"env.path": digest}} if digest else {}
        write_planning_run(str(seed), seed + 1, env=MDP_FILE, seed=seed, **settings)


def test_different_input_digests_are_different_problems():
    write_digest_runs("a" * 16, "a" * 16, "b" * 16, None)
    assert compute_results()[["seeds", "best"]].to_numpy().tolist() == [[1, False], [2, False], [1, False]]
    assert set(cpid.load("runs")["setting"]) == {"vi", "digest.env.path = aaaaaaa", "digest.env.path = bbbbbbb"}


def test_digests_with_a_common_prefix_stay_distinct():
    write_digest_runs("a" * 8 + "b", "a" * 8 + "c")
    assert compute_results()["digest.env.path"].tolist() == ["aaaaaaaab", "aaaaaaaac"]


def test_run_without_digest_is_pooled_if_unambiguous():
    write_digest_runs("a" * 16, None, "a" * 16)
    assert compute_results()["seeds"].tolist() == [3]
    assert set(cpid.load("runs")["setting"]) == {"vi"}


def test_different_digests_of_a_component_are_different_methods_on_one_problem():
    for seed, digest in enumerate(("a" * 16, "b" * 16)):
        write_run(digest, [seed], seed=seed, update={"_target_": "Rule"}, input_digests={"update": digest})
    assert compute_results()[["digest.update", "best"]].to_numpy().tolist() == [["aaaaaaa", False], ["bbbbbbb", True]]


def test_digests_are_hidden_if_paths_differ():
    for name in "ab":
        env = MDP_FILE | {"path": f"/data/{name}.csv"}
        write_planning_run(name, env=env, input_digests={"env.path": name * 16})
    assert set(cpid.load("runs")["setting"]) == {"path = a.csv", "path = b.csv"}


@pytest.mark.parametrize(("override", "expected"), [("algo.eta=0.01,0.05", True), ("discount=0.9,0.99", False)])
def test_best_garnet_curve_requires_one_problem(run_sweeps_in_process, override, expected):
    study = "algo=pid_vi", "env=Garnet", "gains=adaptive", "algo.instances=2", "max_iterations=10"
    run_expecting_success("-m", *study, override, "hydra.sweep.dir=runs")
    assert ("best for each MDP" in get_legend_labels(run_plot()["garnets"])) == expected
