"""Tables, legends and `cpid.load_results` give a method one name, whatever its family's defaults."""

from pathlib import Path

import pytest
from fake_runs import build_plots, get_legend_labels, update_run, write_run

import cpid
from cpid.plots import loading, tables
from cpid.plots.comparison import Comparison


def format_results():
    header, *rows = tables.format_results_table(tables.build_results_table(loading.find_runs([Path("runs")])))
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def get_curve_labels():
    return get_legend_labels(build_plots("curves")["curves"].figure)[:-1]


@pytest.mark.parametrize(
    "env", [("env=SafetyPointGoal1",), ("env=SafetyHopperVelocity",), ("env=Gym", "env.id=Pendulum-v1")]
)
def test_family_defaults_are_in_the_table_and_not_in_names(env):
    for algo in ("pid_lagrangian", "sac_pid"):
        write_run(algo, base=(f"algo={algo}", *env))
    results, expected = format_results(), ["PID-Lagrangian", "SAC-PID"]
    assert (
        sorted(get_curve_labels()) == sorted(results["method"]) == list(cpid.load_results("runs")["method"]) == expected
    )
    assert len(set(results["total_steps"])) == 2
    assert results["feasible"] == ["yes", "yes"]


def test_budget_that_varies_within_a_family_is_shown():
    for index, (algo, total_steps) in enumerate([("cpo", 10), ("cpo", 20), ("sac_pid", 30)]):
        write_run(str(index), base=(f"algo={algo}",), total_steps=total_steps)
    assert get_curve_labels() == ["CPO, total_steps = 10", "CPO, total_steps = 20", "SAC-PID, total_steps = 30"]


def test_families_share_a_task_and_are_not_ranked_at_different_budgets():
    for env in ("SafetyPointGoal1", "SafetyHopperVelocity"):
        for algo, total_steps in (("pid_lagrangian", 20), ("sac_pid", 10)):
            write_run(env + algo, base=(f"algo={algo}", f"env={env}"), total_steps=total_steps)
    header, *rows = Comparison(loading.find_runs([Path("runs")])).build_table()
    assert sorted(header[2:]) == ["PID-Lagrangian", "SAC-PID"]
    assert [row[0] for row in rows if row[0]] == ["HopperVelocity", "PointGoal1"]
    assert [sorted(row[2:]) for row in rows if row[1] == "total steps"] == [["10", "20"]] * 2
    assert not any(isinstance(cell, tables.BoldCell) for row in rows for cell in row)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((None, 32), ["PID-Lagrangian", "PID-Lagrangian, LSTM"]),
        ((None, 8, 32), ["PID-Lagrangian", "PID-Lagrangian, LSTM size = 8", "PID-Lagrangian, LSTM size = 32"]),
        ((8, 32), ["LSTM size = 8", "LSTM size = 32"]),
    ],
)
def test_lstm_is_named_and_its_size_is_shown_only_if_sizes_vary(sizes, expected):
    for size in sizes:
        write_run(str(size), base=("network=lstm",) * bool(size), algo={"lstm_size": size})
    assert get_curve_labels() == expected
    assert ("LSTM size" in format_results()) == (8 in sizes)


def test_table_keeps_the_settings_of_an_ambiguous_name():
    write_run("a", label="CPO"), write_run("b", base=("algo=cpo",))
    assert format_results()["algo"] == ["cpo", "pid_lagrangian"]


def test_info_keys_have_columns_and_curves():
    for seed, stock in enumerate((4, 6)):
        directory = write_run(str(seed), seed=seed)
        update_run(directory, {"info_stock": stock, "info_stock_interval": [0, 9]}, {"info_stock": [0, stock]})
    assert {name: cells for name, cells in format_results().items() if "info" in name} == {"info stock": ["5 ± 13"]}
    assert build_plots("info")["info"].data["value"].tolist() == [0, 5]
