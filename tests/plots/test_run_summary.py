"""The subprocess that draws a run's `curves.png`."""

from pathlib import Path

import psutil
import pytest
from conftest import is_alive, wait_until
from fake_runs import write_run

from cpid.plots import run_summary


def get_plot_process():
    def list_processes():
        return [child for child in psutil.Process().children() if is_alive(child) and is_plot_process(child)]

    def is_plot_process(process):
        return run_summary.__name__ in process.cmdline()

    wait_until(list_processes, seconds=20)
    return list_processes()[0]


def test_subprocess_draws_the_same_figure(monkeypatch):
    directory = write_run("ä")
    run_summary.write_run_summary(directory, Path("expected.png"))
    monkeypatch.setattr(run_summary, "write_run_figure", lambda *_: pytest.fail("the figure was drawn in the parent"))
    with run_summary.start_plot_process():
        run_summary.write_run_summary(directory, Path("curves.png"))
    assert Path("curves.png").read_bytes() == Path("expected.png").read_bytes()


def test_killed_subprocess_falls_back_to_the_parent():
    with run_summary.start_plot_process():
        get_plot_process().kill()
        run_summary.write_run_summary(write_run("a"), Path("curves.png"))
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_unused_subprocess_ends_with_the_block():
    with run_summary.start_plot_process():
        process = get_plot_process()
    assert not is_alive(process)
