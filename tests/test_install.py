import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import SHORT_RUN

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_wheel_is_complete_and_runs_outside_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "build", "__pycache__", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    modules = {path.relative_to(source) for path in source.glob("cpid/**/*.py")}
    configs = {"cpid" / path.relative_to(source) for path in source.glob("conf/**/*.yaml")}
    assert not [path for path in modules | configs if not (site / path).exists()]

    command = [sys.executable, site / "bin" / "cpid-run", *SHORT_RUN, "total_steps=100", "hydra.run.dir=run"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert Path("run/curves.png").exists()
    assert list(site.glob("cpid/envs/navigation/__pycache__/*.nbi"))


def run_dev_script(*command, **environment):
    variables = os.environ | {"CPID_VENV": str(Path("venv").absolute())} | environment
    return subprocess.run([ROOT / "scripts" / "dev", *command], env=variables, capture_output=True, text=True)


def test_dev_script_rejects_old_python():
    Path("old").write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.13.1\n')
    Path("old").chmod(0o755)
    result = run_dev_script("true", PYTHON="./old")
    assert result.returncode == 2 and "is Python 3.13.1" in result.stderr and "PYTHON=python3.15" in result.stderr


@pytest.mark.slow
def test_dev_script_rebuilds_venv_of_other_interpreter():
    Path("venv/bin").mkdir(parents=True)
    for name in ("pyvenv.cfg", "bin/python", "stale"):
        Path("venv", name).touch()
    result = run_dev_script("true", PYTHON=sys.executable, PIP_NO_INDEX="1")  # PIP_NO_INDEX skips the installation.
    assert "Rebuilding" in result.stderr and "about 5 GB" in result.stderr
    assert not Path("venv/stale").exists() and Path("venv/bin/python").resolve() == Path(sys.executable).resolve()
