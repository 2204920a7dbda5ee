"""A secret reaches the logger or env that needs it, and no file, name or output."""

import hashlib
import os
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from conftest import CUSTOM_ENV_RUN, call_command, read_summary, run_expecting_error, run_expecting_success

import cpid

pytestmark = pytest.mark.usefixtures("skip_run_plot")
SECRET = "0123456789abcdef0123456789abcdef01234567"
REFERENCE = "${oc.env:CPID_TEST_TOKEN}"
CLIENTS = """
import hashlib, gymnasium

def check_secret(secret):
    if hashlib.sha256(secret.encode()).hexdigest() != "DIGEST":
        raise ValueError(f"rejected {secret}")

class Logger:
    def __init__(self, run, settings, fails=False):
        check_secret(settings["api_key"] + "!" * fails)
        with (run.folder / "connections.txt").open("a") as file:
            print(repr(run.settings), file=file)

    def log(self, step, values):
        pass

def make_env(token):
    check_secret(token)
    return gymnasium.make("known_envs:linear-v0").unwrapped

gymnasium.register("Authenticated-v0", make_env, disable_env_checker=True)
"""
LOGGER = "logger._target_=secret_clients.Logger"


@pytest.fixture(autouse=True)
def write_client_module(_change_to_tmp_path, monkeypatch):
    Path("secret_clients.py").write_text(CLIENTS.replace("DIGEST", hashlib.sha256(SECRET.encode()).hexdigest()))
    monkeypatch.setenv("CPID_TEST_TOKEN", SECRET)


def find_leaks():
    leaks = []
    for path in Path().rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                content = archive.read("tree.npy")
        if SECRET in str(path) or SECRET.encode() in content:
            leaks.append(str(path))
    return leaks


def count_connections(path):
    return len(Path(path, "connections.txt").read_text().splitlines())


@pytest.mark.parametrize("value", [REFERENCE, SECRET], ids=["variable", "literal"])
def test_logger_secret_is_not_stored_or_shown(value, monkeypatch):
    arguments = *CUSTOM_ENV_RUN, LOGGER, f"logger.settings.api_key={value}", "label=${logger.settings.api_key}"
    output = (
        run_expecting_success(*arguments, "snapshot_every=80").out
        + run_expecting_success(*arguments, "--cfg", "all", "--resolve").out
    )
    [path] = Path("outputs").iterdir()
    assert "CPID_LOGGER_SETTINGS_API_KEY" not in os.environ
    variable = "CPID_TEST_TOKEN" if value == REFERENCE else "CPID_LOGGER_SETTINGS_API_KEY"
    monkeypatch.delenv("CPID_TEST_TOKEN")
    assert f"set the environment variable {variable}" in run_expecting_error(f"resume={path}", "total_steps=320")
    monkeypatch.setenv(variable, SECRET)
    output += run_expecting_success(f"resume={path}", "total_steps=320").out
    output += run_expecting_success("-cd", path, "-cn", "config", "hydra.run.dir=repeated").out
    assert (count_connections(path), count_connections("repeated")) == (2, 1)
    assert SECRET not in output and not find_leaks()


@pytest.mark.slow
def test_literal_secret_reaches_sweep_subprocesses():
    logger = LOGGER, f"logger.settings.api_key={SECRET}"
    run_expecting_success("-m", "algo=vi", "max_iterations=2", *logger, "hydra.sweep.dir=sweep")
    run_expecting_success("-m", "algo=vi", "seed=1", *logger, "logger.fails=true", "hydra.sweep.dir=sweep")
    assert count_connections("sweep/run") == 1
    assert "rejected ***!" in Path("sweep/sweep.log").read_text()
    assert not find_leaks()


def test_resume_request_does_not_store_literal_secret(run_sweeps_in_process, monkeypatch):
    run_expecting_success("-m", "algo=vi", "max_iterations=2", "hydra.sweep.dir=sweep")
    monkeypatch.setattr("cpid.cli.sweeps._supervise_launcher", lambda *_: None)
    call_command("run", "resume=sweep", "max_iterations=4", LOGGER, f"logger.settings.api_key={SECRET}")
    assert "CPID_LOGGER_SETTINGS_API_KEY" in Path("sweep/run/request.json").read_text()
    assert not find_leaks()
    assert "several literal values" in run_expecting_error(
        "-m", "algo=vi", LOGGER, "logger.settings.api_key=first,second"
    )


def test_train_passes_literal_secret_and_restores_environment():
    before = dict(os.environ)
    cpid.train(
        "ChainWalk", "vi", logger={"_target_": "secret_clients.Logger", "settings": {"api_key": SECRET}}, folder="run"
    )
    assert count_connections("run") == 1 and dict(os.environ) == before and not find_leaks()


def test_env_secret_is_deferred_and_other_variables_are_stored_resolved(monkeypatch):
    monkeypatch.setenv("GAIN", "0.25")
    env = "env.id=secret_clients:Authenticated-v0", f"env.kwargs.token={REFERENCE}"
    run_expecting_success(*CUSTOM_ENV_RUN, *env, "kp=${oc.env:GAIN}", "hydra.run.dir=run")
    monkeypatch.delenv("GAIN")
    run_expecting_success("resume=run", "total_steps=320")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["kp"], config["env"]["kwargs"], read_summary("run")["status"]) == (
        0.25,
        {"token": REFERENCE},
        "finished",
    )
    assert not find_leaks()


def test_wandb_receives_secret_only_as_credential(monkeypatch):
    import wandb

    for name, value in {"ERROR_REPORTING": "false", "MODE": "offline", "CACHE_DIR": "cache", "CONFIG_DIR": "."}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    calls, init = [], wandb.init

    def record_call(**arguments):
        calls.append((arguments["settings"]["api_key"], repr([arguments["config"], sys.argv])))
        return init(**arguments)

    monkeypatch.setattr(wandb, "init", record_call)
    try:
        run_expecting_success("algo=vi", "max_iterations=2", "logger=wandb", f"logger.settings.api_key={SECRET}")
    finally:
        wandb.teardown()
    [(api_key, uploaded)] = calls
    assert api_key == SECRET and SECRET not in uploaded
    assert not find_leaks()
