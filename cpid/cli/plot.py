"""`cpid-plot`: figures and tables from run directories."""

import argparse
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from cpid.cli import common as cli
from cpid.core.errors import UserError
from cpid.plots.options import AxisRange, Band, PlotOptions
lazy from cpid.plots import axis_ranges, figures, loading, style, tables
lazy from cpid.plots.comparison import Comparison
lazy from cpid.plots.fonts import apply_fallback_fonts

_DESCRIPTION = """\
Examples:
  cpid-plot outputs/gain_grid
  cpid-plot outputs/first outputs/second --out paper/figures --smooth 10
  cpid-plot outputs/tradeoff --range return 20 max --log cost --band std

Finds the runs and evaluated controllers under each directory, groups their seeds and draws the figures that apply.
Each is written as PNG and PDF with its numbers as CSV, beside the results table as CSV, Markdown and LaTeX."""
_IQM_REQUIREMENTS = (
    "It requires finished runs of every method with a reported cost, a positive limit and a positive best return."
)


def main() -> None:
    """Run `cpid-plot` with `sys.argv`, and exit."""
    cli.run_and_exit(_write_outputs)


def _parse_arguments() -> argparse.Namespace:
    parser = cli.CommandParser("cpid-plot", _DESCRIPTION)
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR", help="a run, a sweep or a parent directory")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: DIR/figures, or ./figures for several")
    parser.add_argument("--smooth", type=int, default=1, metavar="N", help="average training curves over N rows")
    parser.add_argument("--order", nargs="+", default=[], metavar="NAME", help="methods and tasks to put first")
    parser.add_argument(
        "--widths", nargs=2, type=float, default=[], metavar=("COLUMN", "PAGE"), help="in inches; default: 3.25 6.75"
    )
    parser.add_argument(
        "--band",
        choices=[band.value for band in Band],
        default=Band.AUTO.value,
        help="the spread over seeds in bands and error bars; auto is ci (95%%), or range if a mean has two seeds",
    )
    parser.add_argument(
        "--range",
        nargs=3,
        action="append",
        default=[],
        metavar=("AXIS", "MIN", "MAX"),
        help="the ends of every axis that shows a metric, such as return, cost or steps; `min` and `max` fit the data",
    )
    parser.add_argument("--log", action="append", default=[], metavar="AXIS", help="give that metric a log scale")
    arguments = parser.parse_args()
    if not all(min_width <= width <= 30 for min_width, width in zip((2.5, 4.5), arguments.widths, strict=False)):
        raise UserError("--widths takes inches: from 2.5 for a column and from 4.5 for a page, up to 30")
    if arguments.smooth < 1:
        raise UserError(f"--smooth must be at least 1, got {arguments.smooth}")
    return arguments


def _parse_axis_range(name: str, low_text: str, high_text: str) -> AxisRange:
    message = (
        f"--range {name} takes a finite MIN or `min`, then a larger finite MAX or `max`; got {low_text} {high_text}"
    )
    try:
        low, high = None if low_text == "min" else float(low_text), None if high_text == "max" else float(high_text)
    except ValueError:
        raise UserError(message) from None
    ends = [end for end in (low, high) if end is not None]
    if not all(map(math.isfinite, ends)) or (len(ends) == 2 and ends[0] >= ends[1]):
        raise UserError(message)
    return low, high


def _write_outputs() -> int:
    arguments = _parse_arguments()
    ranges = {name: _parse_axis_range(name, *ends) for name, *ends in arguments.range}
    options = PlotOptions(arguments.smooth, Band(arguments.band), ranges, arguments.log)
    runs = loading.find_runs(arguments.directories, with_controllers=True)
    parent_directory = arguments.directories[0] if len(arguments.directories) == 1 else Path()
    output_directory = arguments.out or parent_directory / "figures"
    comparison = Comparison(runs, arguments.order)
    _validate_order(arguments.order, [*comparison.methods, *comparison.env_names] if comparison else [])
    with style.use_paper_style(*arguments.widths):
        plots: Iterable[style.Plot] = chain(
            comparison.generate_plots(options) if comparison else (), figures.generate_plots(runs, options)
        )
        if requested_axes := [*ranges, *options.log_axes]:
            _validate_axis_names(requested_axes, plots := list(plots))
        output_directory.mkdir(parents=True, exist_ok=True)
        _write_tables(runs, comparison, output_directory)
        plot_names = [_write_plot(plot, options, output_directory) for plot in plots]
    print(
        f"Figures: {', '.join(plot_names)}" if plot_names else "No run has logged a row yet, so there are no figures."
    )
    return cli.print_result_path(output_directory, 0)


def _write_tables(runs: Sequence[loading.Run], comparison: Comparison, output_directory: Path) -> None:
    results = tables.build_results_table(runs)
    tables.write_csv(results, output_directory / "results.csv")
    cells_by_name = {"results": tables.format_results_table(results)} | (
        {"tasks": comparison.build_table()} if comparison else {}
    )
    for name, cells in cells_by_name.items():
        (output_directory / f"{name}.md").write_text(tables.format_markdown(cells), encoding="utf-8")
        (output_directory / f"{name}.tex").write_text(tables.format_latex(cells), encoding="utf-8")
    print(tables.format_text(cells_by_name["tasks" if comparison else "results"]))
    if comparison:
        comparable_rows = comparison.find_comparable_rows()
        if excluded_tasks := [row.name for row in comparison.rows if row not in comparable_rows]:
            print(f"The interquartile mean excludes: {'; '.join(excluded_tasks)}. {_IQM_REQUIREMENTS}")
        shown_labels = {label for row in comparison.rows for label in row.controllers}
        if labels := sorted({run.config["label"] for run in runs if run.is_controller} - shown_labels):
            print(f"No task has the env and the limit of these controllers, so see results.md: {'; '.join(labels)}.")


def _write_plot(plot: style.Plot, options: PlotOptions, output_directory: Path) -> str:
    """Write the files of `plot`, and return its name."""
    axis_ranges.apply_axis_options(plot.figure, options)
    apply_fallback_fonts(plot.figure)
    style.save_figure(plot.figure, [output_directory / f"{plot.name}.{extension}" for extension in ("png", "pdf")])
    tables.write_csv(plot.data, output_directory / f"{plot.name}.csv")
    return plot.name


def _validate_axis_names(names: Sequence[str], plots: Sequence[style.Plot]) -> None:
    valid_names = sorted({name for plot in plots for name in axis_ranges.list_axis_names(plot.figure)})
    for name in names:
        if name not in valid_names:
            hint = f"; choose from {', '.join(valid_names)}" if valid_names else ""
            raise UserError(f"--range and --log take the name of an axis, and no figure has {name}{hint}")


def _validate_order(order: list[str], valid_names: list[str]) -> None:
    for name in order:
        if name not in valid_names and name.removeprefix("Safety") not in valid_names:
            if valid_names:
                raise UserError(f"--order has no method or task {name}; choose from {', '.join(valid_names)}")
            raise UserError(f"--order {name} requires runs of several methods on several tasks")


if __name__ == "__main__":
    main()
