"""Several methods on several tasks."""

from pathlib import Path

import pytest
from conftest import run_expecting_error
from fake_runs import get_legend_labels, read_output, read_task_rows, run_plot, write_run

from cpid.plots import figures

TASKS = ("SafetyCarGoal1", "SafetyPointGoal1")


@pytest.fixture(autouse=True)
def _skip_per_task_figures(monkeypatch):
    monkeypatch.setattr(figures, "generate_plots", lambda *_: ())


def test_table_curves_and_iqm_across_tasks():
    returns = {"SafetyPointGoal1": ([10, 20], [40, 40]), "SafetyCarGoal1": ([1, 2], [3, 5])}
    for task, (default_returns, labeled_returns) in returns.items():
        env, cost = {"name": task}, 50.0 if "Point" in task else 25.0
        for seed in (0, 1):
            write_run(f"{task}/default{seed}", [0, default_returns[seed]], env=env, seed=seed)
            write_run(
                f"{task}/labeled{seed}", [0, labeled_returns[seed]], cost=cost, env=env, seed=seed, label="A_1", kp=3
            )
    run_plot("--order", "SafetyPointGoal1", "A_1")["interquartile_mean"].draw_without_rendering()
    assert Path("runs/figures/tasks.md").read_text().splitlines()[:5] == [
        r"| Task | Result | A\_1 | PID-Lagrangian |",
        "| --- | --- | --- | --- |",
        "| PointGoal1 | return / cost | 40 ± 0 / 50 ± 0 | **15 ± 64 / 20 ± 0** |",
        "|  | met | 0 of 2 (2 not met) | 2 of 2 |",
        "|  | last iterate cost / cost excess | 50 ± 0 / 1 ± 0 | 20 ± 0 / 1 ± 0 |",
    ]
    assert r"return / cost & \textbf{4 $\pm$ 13 / 25 $\pm$ 0}" in Path("runs/figures/tasks.tex").read_text()
    means = read_output("interquartile_mean").set_index(["setting", "measure"])
    assert means["iqm"].tolist() == pytest.approx([1, 1.5, 0.375, 0.8])
    assert means[["met", "runs"]].to_numpy().tolist() == [[2, 4]] * 2 + [[4, 4]] * 2
    # The leave-one-out estimates are 0.25 and 0.5 on both tasks, so each has variance 1/64 and ν = 2.
    half_width = 0.125 + 4.302653 * (2 / 64) ** 0.5
    interval = means.loc[("pid_lagrangian", "return"), ["low", "high"]].tolist()
    assert interval == pytest.approx([0.375 - half_width, 0.375 + half_width])
    assert read_output("tasks").groupby(["task", "setting", "metric"]).ngroups == 8
    error = run_expecting_error("runs", "--order", "cpo", command="plot")
    assert "choose from pid_lagrangian, A_1, CarGoal1, PointGoal1" in error


def test_different_limits_and_budgets_get_separate_rows():
    for task in TASKS:
        write_run(f"{task}A", [9], cost=0.5, env={"name": task}, label="A", cost_limit=100, total_steps=60_000)
        write_run(f"{task}B", [1], cost=0.5, env={"name": task}, label="B", cost_limit=1, total_steps=8_000)
    figures_by_name = run_plot()
    assert read_task_rows()[:2] == [
        ["CarGoal1, total_steps = 60000, limit = 100", "9 / 0.5", ""],
        ["CarGoal1, total_steps = 8000, limit = 1", "", "1 / 0.5"],
    ]
    assert figures_by_name["tasks"].axes[1].get_title() == "CarGoal1\ntotal_steps = 8000\nlimit = 1"
    assert "interquartile_mean" not in figures_by_name


def test_cell_with_failed_seeds_is_annotated_and_not_ranked():
    for task in TASKS:
        for seed in range(3):
            status = "failed" if seed and "Car" in task else "finished"
            write_run(f"{task}A{seed}", [9], status, env={"name": task}, label="A", seed=seed)
            write_run(f"{task}B{seed}", [1], env={"name": task}, label="B", seed=seed)
    figure = run_plot()["interquartile_mean"]
    assert read_task_rows() == [
        ["CarGoal1", "9 / 20 (n = 1; 2 failed)", "**1 ± 0 / 20 ± 0**"],
        ["PointGoal1", "**9 ± 0 / 20 ± 0**", "1 ± 0 / 20 ± 0"],
    ]
    assert "1 of 2 tasks" in figure.get_suptitle()


def test_iqm_weights_tasks_equally_and_seed_counts_are_shown():
    for task, seed_count, cost in zip(TASKS, (9, 3), (12.5, 37.5), strict=True):
        for seed in range(seed_count):
            write_run(f"{task}A{seed}", [9], cost=cost, env={"name": task}, label="A", seed=seed)
        write_run(f"{task}B", [10], env={"name": task}, label="B")
    figure = run_plot()["interquartile_mean"]
    assert read_output("interquartile_mean").query("setting == 'A' and measure == 'cost'")[
        "iqm"
    ].item() == pytest.approx(1)
    assert read_task_rows()[0] == ["CarGoal1", "**9 ± 0 / 12.5 ± 0 (n = 9)**", "10 / 20 (n = 1; 8 missing)"]
    assert [text.get_text() for text in figure.axes[0].get_yticklabels()] == ["A\n(n = 3–9)", "B\n(n = 1)"]


def test_method_has_one_name_on_every_task():
    write_run("a", env={"name": TASKS[0]}, kp=0)
    write_run("b", env={"name": TASKS[0]}, kp=1)
    write_run("c", env={"name": TASKS[1]}, kp=1)
    write_run("d", env={"name": TASKS[1]}, base=("algo=cpo",))
    assert get_legend_labels(run_plot()["tasks"]) == [
        "CPO",
        "PID-Lagrangian, $K_P$ = 0",
        "PID-Lagrangian, $K_P$ = 1",
        "limit",
    ]


def test_narrow_page_holds_fewer_tasks():
    for task in ("PointGoal1", "PointGoal2", "CarGoal1", "CarGoal2", "AntGoal1"):
        for label in "AB":
            write_run(task + label, env={"name": f"Safety{task}"}, label=label)
    assert {name: figure.get_figwidth() for name, figure in run_plot("--widths", 2.5, 4.5).items()} == {
        "tasks": 4.5,
        "tasks_2": 4.5,
        "interquartile_mean": 2.5,
    }


def test_long_task_names_wrap_without_overlap():
    names = ["HalfCheetahVelocity", "PointGoal1", "CarGoal1", "AntGoal1", "warehouse_with_many_shelves-v0"]
    for name in names:
        for label in "AB":
            write_run(name + label, env={"name": name}, label=label)
    figure = run_plot("--order", *names)["tasks"]
    figure.draw_without_rendering()
    titles = [axes.title for axes in figure.axes[:5]]
    assert [title.get_text().replace("\n", "") for title in titles] == names
    edges = [edge for title in titles for edge in title.get_window_extent().intervalx]
    assert [0, *edges, figure.bbox.x1] == sorted([0, *edges, figure.bbox.x1])
