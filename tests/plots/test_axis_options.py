"""`--band`, `--range` and `--log`, and their defaults."""

from pathlib import Path

import numpy as np
import pytest
from conftest import run_expecting_error
from fake_runs import build_plots, get_legend_title, read_output, run_plot, write_run
from matplotlib.figure import Figure

from cpid.plots import constrained, figures, run_figure
from cpid.plots.axis_ranges import apply_axis_options, name_axes
from cpid.plots.options import Band, PlotOptions

RETURNS_WITH_OUTLIER = [-14_000, *np.linspace(-400, -200, 39)]


@pytest.fixture(autouse=True)
def _skip_control_figure(monkeypatch):
    monkeypatch.setattr(constrained, "_MAX_CONTROL_TRACES", 0)


def get_annotations(axes):
    return [text.get_text() for text in axes.texts]


def draw_lines(*curves, name="return", **options):
    """Return axes with `curves` against their indices, after applying `options`."""
    axes = Figure().subplots()
    for values in curves:
        axes.plot(np.arange(1, len(values) + 1), values)
    name_axes(axes, "steps", name)
    apply_axis_options(axes.figure, PlotOptions(**options))
    return axes


@pytest.mark.parametrize(
    ("returns", "band", "expected", "expected_title"),
    [
        ((1, 5), Band.AUTO, [1, 5], "n = 2; bands: range of seeds"),
        ((1, 3, 5), Band.AUTO, [3 - 4.968275, 3 + 4.968275], "n = 3; bands: 95% interval"),
        ((1, 3, 5), Band.STD, [1, 5], "n = 3; bands: ± standard deviation"),
        ((1, 5), Band.SEM, [1, 5], "n = 2; bands: ± standard error"),
        ((1, 2, 6), Band.RANGE, [1, 6], "n = 3; bands: range of seeds"),
        ((1, 5), Band.NONE, [np.nan] * 2, "n = 2"),
    ],
)
def test_band_is_computed_and_named(returns, band, expected, expected_title):
    for seed, value in enumerate(returns):
        write_run(str(seed), [value], seed=seed)
    plot = build_plots("curves", band=band)["curves"]
    assert plot.data.loc[0, ["low", "high"]].tolist() == pytest.approx(expected, nan_ok=True)
    assert get_legend_title(plot.figure) == expected_title


def test_outlier_of_one_seed_is_clipped_and_annotated():
    write_run("a", RETURNS_WITH_OUTLIER, seed=0)
    write_run("b", [-500, *RETURNS_WITH_OUTLIER[1:]], seed=1)
    return_axes, cost_axes, _ = run_plot()["curves"].axes
    assert -1000 < return_axes.get_ylim()[0] < -400 < -200 < return_axes.get_ylim()[1] < 0
    assert (get_annotations(return_axes), get_annotations(cost_axes)) == (["min −14,000"], [])
    assert read_output("curves")["low"].min() == -14_000


def test_run_figure_clips_and_annotates_an_outlier(monkeypatch):
    drawn = []
    monkeypatch.setattr(run_figure, "apply_fallback_fonts", drawn.append)
    run_figure.write_run_figure(write_run("a", RETURNS_WITH_OUTLIER), Path("curves.png"))
    assert drawn[0].axes[0].get_ylim()[0] > -1000
    assert get_annotations(drawn[0].axes[0]) == ["min −14,000"]
    assert drawn[0].get_suptitle().startswith("PID-Lagrangian on")


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ([0, *[26, 27] * 20], "return"),
        ([-200] * 39 + [-14_000], "return"),
        ([-200] * 20 + [-14_000] * 3 + [-200] * 17, "return"),
        ([200, *[20, 40] * 20], "cost"),
        ([50] + [0] * 39, "cost"),
        ([50] + [0.1] * 39, "lambda"),
    ],
    ids=["fast learning", "final collapse", "temporary collapse", "overshoot", "constant zero", "multiplier"],
)
def test_informative_extremes_are_not_clipped(values, name):
    axes = draw_lines(values, name=name)
    assert axes.get_ylim()[0] <= min(values) < max(values) <= axes.get_ylim()[1]
    assert not axes.texts


def test_short_unfinished_run_does_not_prevent_clipping():
    write_run("a", RETURNS_WITH_OUTLIER), write_run("b", [-14_000, -13_000], "running", seed=1)
    assert run_plot()["curves"].axes[0].get_ylim()[0] > -1000


@pytest.mark.parametrize("seed", range(10))
def test_each_extreme_is_visible_or_annotated(seed):
    rng = np.random.default_rng(seed)
    curves = rng.standard_cauchy((3, 50)) ** 3
    requested_range = [(-1, None), (None, 1), (-1, 1), (1e12, None), (None, -1e12)][seed % 5]
    axes = draw_lines(*curves, axis_ranges={"return": requested_range} if seed < 5 else {})
    low, high = axes.get_ylim()
    annotations = dict(text.replace("−", "-").replace(",", "").split() for text in get_annotations(axes))
    expected = {"min": curves.min()} if curves.min() < low else {}
    expected |= {"max": curves.max()} if curves.max() > high else {}
    assert low < high
    assert {key: float(text) for key, text in annotations.items()} == pytest.approx(expected, rel=0.01)
    assert len(axes.lines) - 3 == sum(curves.min(axis=1) < low) + sum(curves.max(axis=1) > high)


def test_range_and_log_apply_to_every_panel_of_the_metric():
    for limit in (5, 10):
        for kp in (0, 1):
            write_run(f"{limit}{kp}", RETURNS_WITH_OUTLIER, cost=limit + kp, cost_limit=limit, kp=kp)
    figures_by_name = run_plot(
        "--range", "return", "min", "-1e2", "--log", "cost", "--range", "steps", 0, 3000, "--range", "cost", 5.5, 20
    )
    for axes in figures_by_name["curves"].axes[:2]:
        assert axes.get_ylim()[0] < -14_000
        assert (axes.get_ylim()[1], axes.get_xlim(), get_annotations(axes)) == (-100, (0, 3000), ["max 4,000"])
    assert {axes.get_yscale() for axes in figures_by_name["curves"].axes[2:4]} == {"log"}
    (axes,) = figures_by_name["return_against_cost"].axes
    assert (axes.get_xscale(), axes.get_xlim(), get_annotations(axes)) == ("log", (5.5, 20), ["min 5"])


@pytest.mark.parametrize(("values", "axis_ranges"), [([-14_000, -200], {}), ([0, 5], {}), ([1, 5], {"return": (0, 9)})])
def test_log_scale_is_symmetric_if_it_would_drop_a_value(values, axis_ranges):
    axes = draw_lines(values, log_axes=["return"], axis_ranges=axis_ranges)
    assert axes.get_yscale() == "symlog"
    assert axes.get_ylim()[0] <= min(values) < max(values) <= axes.get_ylim()[1]


def test_cost_cap_of_the_task_grid_is_annotated_and_can_be_lifted(monkeypatch):
    monkeypatch.setattr(figures, "generate_plots", lambda *_: ())
    for env in ("SafetyCarGoal1", "SafetyPointGoal1"):
        for label in "AB":
            summary = {"return": 1, "cost": 20, "cost_limit": 0}
            write_run(env + label, cost=[150, 20], summary=summary, env={"name": env}, label=label)
    assert get_annotations(run_plot()["tasks"].axes[2]) == ["max 150"]
    assert run_plot("--range", "cost", 0, "max")["tasks"].axes[2].get_ylim()[1] > 150


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--log", "reward"), "no figure has reward; choose from cost, lambda, return, steps"),
        (("--range", "cost", 5, 1), "larger finite MAX"),
        (("--range", "cost", "nan", 1), "got nan 1"),
        (("--range", "cost", "max", 1), "got max 1"),
        (("--band", "wide"), "invalid choice"),
    ],
)
def test_invalid_option_is_rejected_before_writing(arguments, expected):
    write_run("a")
    assert expected in run_expecting_error("runs", *arguments, command="plot")
    assert not Path("runs/figures").exists()
