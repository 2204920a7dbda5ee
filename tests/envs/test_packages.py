"""The engines with conflicting packages, other tools' settings and read-only directories."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import platformdirs
import pytest

from cpid.core.errors import RunFailure, UserError
from cpid.envs import make_vec, packages
from cpid.envs.navigation import robots


def write_package_metadata(directory, name, version):
    (directory / f"{name}-{version}.dist-info").mkdir(parents=True)
    (directory / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def test_assets_with_wrong_digest_are_not_used(monkeypatch, tmp_path):
    original_assets = robots.get_official_assets()
    package, cache = tmp_path / "safety_gymnasium", tmp_path / "cpid" / original_assets.name
    for copy in (package / "assets", cache):
        shutil.copytree(original_assets, copy)
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    assert robots.get_official_assets() == package / "assets"
    ant = (original_assets / "xmls/ant.xml").read_text()
    for copy in (package / "assets", cache):
        (copy / "xmls/ant.xml").write_text(ant.replace("density=", 'density="5" mass='))
    assert (robots.get_official_assets() / "xmls/ant.xml").read_text() == ant


def test_interpreter_path_is_expanded_and_wrong_version_rejected(monkeypatch, tmp_path):
    write_package_metadata(tmp_path / "site", "safety_gymnasium", "1.2.0")
    Path("python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} "$@"')
    Path("python").chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(RunFailure, match=r"has safety-gymnasium 1\.2\.0"):
        make_vec("SafetyPointGoal1", engine="official", python="~/python")


def test_conflicting_mujoco_version_is_rejected(monkeypatch, tmp_path):
    write_package_metadata(tmp_path, "mujoco", "3.3.0")
    monkeypatch.syspath_prepend(tmp_path)
    packages.check_mujoco_version.cache_clear()
    with pytest.raises(UserError, match=r"mujoco 3\.3\.0 clashes"):
        make_vec("SafetyPointGoal1")


def test_uv_uses_pip_index_and_ignores_uv_python(monkeypatch):
    Path("pip.conf").write_text("[global]\nindex-url = file:///mirror/simple\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    environment = packages.get_uv_environment()
    assert (environment["UV_DEFAULT_INDEX"], "UV_PYTHON" in environment) == ("file:///mirror/simple", False)


def test_kernel_compiles_without_writable_cache():
    # A file in place of each cache directory blocks writes even for root.
    Path("__pycache__").touch()
    Path("one.py").write_text("from cpid.core.jit import kernel\n@kernel\ndef one(): return 1\nprint(one())")
    read_only_environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(Path("__pycache__").absolute()))
    assert subprocess.check_output([sys.executable, "one.py"], env=read_only_environment, text=True) == "1\n"


def test_mujoco_writes_no_log_file():
    import mujoco

    make_vec("SafetyHumanoidVelocity").close()
    model = mujoco.MjModel.from_xml_string(
        "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
    )
    data = mujoco.MjData(model)
    data.qvel[:] = np.nan
    mujoco.mj_step(model, data)
    assert data.warning.number.any()
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "mask", [[2, 3], [True] * 4, np.array([0, 0, 1, 1]), np.ones(3, bool), np.ones((4, 1), bool), np.zeros(4, bool)]
)
def test_invalid_reset_mask_is_rejected(mask):
    with closing(make_vec("SafetyPointGoal1", 4)) as vector_env:
        before, _ = vector_env.reset(seed=0)
        with pytest.raises(UserError, match="array of 4 booleans"):
            vector_env.reset(options={"reset_mask": mask})
        after, _ = vector_env.reset(options={"reset_mask": np.arange(4) >= 2})
    assert (before == after).all(axis=1).tolist() == [True, True, False, False]
