"""Config groups, precedence, interpolation and Hydra's flags."""

import copy
import logging
import os
import shutil
from pathlib import Path

import pytest
import yaml
from conftest import (
    CUSTOM_ENV_RUN,
    call_command,
    compose_jobs,
    read_metrics,
    run_expecting_error,
    run_expecting_success,
)

from cpid.config import compose, validation
from cpid.config.session import Session
from cpid.envs import catalog

pytestmark = pytest.mark.usefixtures("run_sweeps_in_process")
CONF = Path(__file__).parents[2] / "conf"
SESSION_CACHES = {}
FILES = {
    "env/linear": "name: Gym\nid: known_envs:linear-v0\nfamily: quick",
    "env/family/quick": (CONF / "env/family/own.yaml").read_text().replace("1_000_000", "1_024"),
    "env/family/brief": "defaults: [wheeled, _self_]\ntotal_steps: 7",
    "gains/gentle": "name: gentle\nkp: 0.01\nki: 1e-4",
    "algo/wide": "# @package _global_\ndefaults: [pid_lagrangian]\nalgo: {hidden_sizes: [7]}",
    "multiplier/window": "_target_: custom_components.StatelessMultiplier\ngain: 2",
    "experiment/mine": "# @package _global_\ndefaults: [override /env: linear, override /gains: gentle]\nkd: 0.5",
    "experiment/by_value": "# @package _global_\ngains: pid\nenv: {name: SafetyHopperVelocity}",
    "experiment/doggo": "# @package _global_\nseed: 77",
    "main": "defaults: [algo: lagrangian, env: linear, _self_]\nseed: 4\nhydra: {run: {dir: 'runs/${algo.name}'}}",
    "grid": "algo: {name: vi}\nhydra: {mode: MULTIRUN, sweeper: {params: {discount: '0.5,0.6'}}, sweep: {dir: grid}}",
}


@pytest.fixture(autouse=True)
def write_config_directory(_change_to_tmp_path, monkeypatch):
    """Also share Hydra's composed configs between the sessions that read identical files, which saves 0.1 s each."""

    def initialize_with_shared_cache(session, *arguments):
        initialize(session, *arguments)
        files = sorted((str(path), path.read_bytes()) for path in Path("my conf").rglob("*.yaml"))
        session._cache = SESSION_CACHES.setdefault(repr([arguments, files]), session._cache)

    initialize = Session.__init__
    monkeypatch.setattr(Session, "__init__", initialize_with_shared_cache)
    for name, text in FILES.items():
        (path := Path("my conf", f"{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def show_config(*arguments):
    return yaml.safe_load(run_expecting_success("--config-dir", "my conf", *arguments, "--cfg", "job").out)


def get_gains(*arguments):
    return [(settings := show_config(*arguments))["kp"], settings["ki"], settings["kd"]]


def test_every_env_has_config_file_with_name_and_family():
    files = {path.stem: yaml.safe_load(path.read_text()) for path in CONF.glob("env/*.yaml")}
    assert {name: file["name"] for name, file in files.items()} == {
        name: name for name in (*catalog.NAMES, *validation.TABULAR_ENVS)
    }
    assert all(files[name]["family"] == compose.get_default_family(name) for name in catalog.NAMES)
    assert [files[f"Safety{name}"]["family"] for name in ("CarGoal1", "AntGoal1", "AntVelocity")] == [
        "wheeled",
        "legged",
        "velocity",
    ]


def test_custom_component_removes_family_defaults():
    default = show_config("env=SafetyDoggoGoal1")["algo"]
    custom = show_config(
        "env=SafetyDoggoGoal1", "multiplier=window", "network._target_=custom_components.GatedNetwork"
    )["algo"]
    assert {key for key in default if default[key] != custom[key]} == {"predict", "max_lambda", "hidden_sizes"}


def test_family_cases_merge_with_inherited_cases():
    ant, doggo = (show_config(f"env=Safety{robot}Push2", "engine=official") for robot in ("Ant", "Doggo"))
    assert (ant["algo"]["action_repeat"], doggo["algo"]["action_repeat"], ant["num_envs"]) == (1, 2, 4)


def test_null_restores_default_except_for_max_lambda():
    default = show_config("env=SafetyDoggoGoal1")["algo"]
    null_overrides = "algo.max_lambda=null", "algo.batch_size=null"
    assert default | {"max_lambda": None} == show_config("env=SafetyDoggoGoal1", *null_overrides)["algo"] != default


def test_custom_group_files():
    settings = show_config("experiment=mine", "algo=wide")
    assert (settings["env"]["id"], settings["total_steps"]) == ("known_envs:linear-v0", 1024)
    assert (settings["algo"]["hidden_sizes"], settings["kp"], settings["ki"], settings["kd"]) == ([7], 0.01, 1e-4, 0.5)
    assert show_config("multiplier=window", "multiplier.gain=3")["multiplier"] == {
        "_target_": "custom_components.StatelessMultiplier",
        "gain": 3,
    }
    assert show_config("experiment=doggo")["seed"] == 77
    assert show_config("env.family=brief") == show_config("total_steps=7")
    assert get_gains("algo=pid_vi", "gains=gentle") == [0.01, 1e-4, 0]
    assert "gentle" in run_expecting_success("--config-dir", "my conf", "--list").out
    assert "did you mean env=linear" in run_expecting_error("--config-dir", "my conf", "env=linaer")


def test_searchpath_finds_custom_files():
    assert (
        yaml.safe_load(run_expecting_success("hydra.searchpath=['file://my conf']", "gains=gentle", "--show").out)["kp"]
        == 0.01
    )


def test_overrides_take_precedence_over_experiment():
    assert {job.kp for job in compose_jobs("experiment=gain_grid", "gains=i")} == {0}
    assert get_gains("experiment=mine", "gains=pi", "ki=7") == [0.1, 7, 0]
    assert show_config("experiment=by_value", "env=SafetyPointGoal2")["discount"] == show_config()["discount"]


def test_group_chosen_by_value():
    assert show_config("experiment=by_value") == show_config("gains=pid", "env=SafetyHopperVelocity")
    assert show_config("env.name=SafetyHopperVelocity") == show_config("env=SafetyHopperVelocity")


def test_custom_primary_config():
    run_expecting_success("--config-dir", "my conf", "--config-name", "main", "algo.eval_episodes=2")
    assert yaml.safe_load(Path("runs/lagrangian/config.yaml").read_text())["seed"] == 4
    run_expecting_success("-cd", "my conf", "-cn", "grid", "env=ChainWalk")
    assert {path.name for path in Path("grid").glob("disc*")} == {"discount=0.5", "discount=0.6"}


@pytest.mark.slow
def test_repeat_saved_run_with_overrides():
    run_expecting_success(*CUSTOM_ENV_RUN, "gains=pid", "label='\\${text}'", "hydra.run.dir=first")
    run_expecting_success(*CUSTOM_ENV_RUN, "gains=pid", "seed=1", "hydra.run.dir=expected")
    repeat_arguments = "--config-dir", "first", "--config-name", "config"
    run_expecting_success(*repeat_arguments, "seed=1", "hydra.run.dir=second")
    assert read_metrics("second").equals(read_metrics("expected"))
    ppo_config = yaml.safe_load(run_expecting_success(*repeat_arguments, "algo=ppo", "--show").out)
    assert (ppo_config["label"], ppo_config["algo"]["batch_size"], "kp" in ppo_config) == ("${text}", 80, False)
    assert (
        yaml.safe_load(run_expecting_success(*repeat_arguments, "algo=lagrangian", "env=SafetyCarGoal1", "--show").out)[
            "kd"
        ]
        == 0
    )


def test_gain_set_overrides_saved_run_but_not_command_line():
    Path("first").mkdir()
    Path("first/config.yaml").write_text(run_expecting_success("env=SafetyDoggoGoal1", "--show").out)
    algo = show_config("-cd", "first", "-cn", "config", "gains=paper", "algo.free_share=0.5")["algo"]
    assert (algo["predict"], algo["max_lambda"], algo["free_share"]) == (False, None, 0.5)


def test_gain_set_with_global_package():
    Path("my conf/gains/flat.yaml").write_text("# @package _global_\nkp: 0.02\nki: 0.001\n")
    assert get_gains("gains=flat") == [0.02, 0.001, 0]


def test_repeat_format_1_run_keeps_its_settings():
    shutil.copytree(Path(__file__).parents[1] / "runs/format_1/velocity", "old")
    algo = yaml.safe_load(run_expecting_success("-cd", "old", "-cn", "config", "--show").out)["algo"]
    assert (algo["decay_power"], algo["optimiser"], algo["predict"]) == (1, "adam", False)


def test_interpolation_of_defaults_resolvers_and_hydra_settings(monkeypatch):
    monkeypatch.setenv("OUTPUT_ROOT", "here")
    assert show_config("kd=${kp}", "label=${env.name}-${seed}-${algo.clip}")["label"] == "SafetyPointGoal1-0-0.2"
    run_expecting_success(
        "algo=vi", "hydra.run.dir=${oc.env:OUTPUT_ROOT}/${hydra:runtime.choices.algo}/${discount}/${now:%Y}"
    )
    assert len(list(Path("here/vi/0.99").glob("2???/summary.json"))) == 1
    run_expecting_success(
        "-m", "algo=vi", "seed=3,4", "hydra.sweep.dir=s", "hydra.sweep.subdir='${hydra.job.num}_${seed}'"
    )
    assert {path.parent.name for path in Path("s").glob("*/config.yaml")} == {"0_3", "1_4"}


def test_cfg_and_info_flags(monkeypatch):
    for name in ("level", "handlers"):  # Hydra's --info sets the root logger to DEBUG.
        monkeypatch.setattr(logging.root, name, copy.copy(getattr(logging.root, name)))
    assert run_expecting_success("--cfg", "job", "--resolve", "-p", "algo.clip").out == "0.2\n"
    assert (
        yaml.safe_load(run_expecting_success("--cfg", "hydra", "--resolve", "hydra.run.dir=r${seed}").out)["hydra"][
            "run"
        ]["dir"]
        == "r0"
    )
    assert yaml.safe_load(run_expecting_success("--cfg", "all").out).keys() > {"hydra", "kp"}
    assert "my conf" in run_expecting_success("-cd", "my conf", "--info", "searchpath").out
    assert (
        "gains/gentle" in run_expecting_success("-cd", "my conf", "experiment=mine", "seed=3", "--info", "defaults").out
    )
    assert os.listdir() == ["my conf"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("line", "expected"),
    [("env=SafetyCarGo", "env=SafetyCarGoal1"), ("cost_l", "cost_limit="), ("algo=ppo algo.cl", "algo.clip=")],
)
def test_tab_completion(monkeypatch, line, expected):
    monkeypatch.setenv("COMP_LINE", f"cpid-run {line}")
    assert expected in call_command("run", "-sc", "query=bash").out.split()


@pytest.mark.parametrize(
    ("file", "text", "argument", "expected"),
    [
        ("gains/bad", "kpp: 1", "gains=bad", "did you mean kp?"),
        ("env/bad", "name: Gym\nidd: x", "env=bad", "did you mean env.id?"),
        ("env/bad", "id: x", "env=bad", "env.name is missing"),
        ("experiment/bad", "a: [", "experiment=bad", "while parsing a flow node"),
        ("experiment/bad", "kp: 1", "experiment=bad", "must have the header # @package _global_"),
    ],
)
def test_invalid_config_file_error(file, text, argument, expected):
    Path("my conf", f"{file}.yaml").write_text(text)
    message = run_expecting_error("-cd", "my conf", argument)
    assert expected in message and ("parsing" not in expected or "bad.yaml" in message)


@pytest.mark.parametrize(
    "header",
    [
        "---\n# @package _global_\n",
        "--- # @package _global_\n",
        "\ufeff# @package _global_\r\n",
        "%YAML 1.1\n\n# " + "A long comment. " * 40 + "\n---\n\n#@package _global_\n",
    ],
    ids=["document_start", "same_line", "byte_order_mark", "comments"],
)
def test_package_header_after_other_lines(header):
    Path("my conf/experiment/header.yaml").write_bytes(f"{header}defaults: [override /algo: cup]\nseed: 5".encode())
    config = show_config("experiment=header")
    assert (config["algo"]["name"], config["seed"]) == ("cup", 5)


def test_integer_segments_of_dotted_keys():
    gym = "env=Gym", "env.id=Bonus-v0"
    jobs = compose_jobs(*gym, "env.kwargs.bonus.10=100,200", "env.kwargs.bonus.x1=1", "env.kwargs.flags.true=1")
    assert [job.env.kwargs for job in jobs] == [{"bonus": {10: n, "x1": 1}, "flags": {True: 1}} for n in (100, 200)]
    [job] = compose_jobs(*gym, "env.kwargs.bonus={10:1,20:2}", "env.kwargs.bonus.10=100")
    assert job.env.kwargs == {"bonus": {10: 100, 20: 2}}
    Path("my conf/multiplier/table.yaml").write_text("_target_: a.B\ntable: {1: 0, '2': 0}\nsizes: [1, 2]")
    multiplier = show_config("multiplier=table", "multiplier.table.1=5", "multiplier.table.2=6", "multiplier.sizes.1=7")
    assert multiplier["multiplier"] == {"_target_": "a.B", "table": {1: 5, "2": 6}, "sizes": [1, 7]}
    assert "2 is not an index of a list of length 2" in run_expecting_error(
        "env=SafetyAntGoal1", "algo.hidden_sizes.2=8"
    )


def test_sweeper_plugin_error_references_optuna_example():
    Path("my conf/search.yaml").write_text("defaults: [override hydra/sweeper: optuna]")
    for arguments in ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", "kp=interval(0,1)", "--config-name=search"):
        assert "examples/optuna_search.py" in run_expecting_error("-m", "-cd", "my conf", arguments)


def test_custom_family_algo_section_overrides_inherited_on_policy_section():
    Path("family/env/family").mkdir(parents=True)
    Path("family/env/family/mine.yaml").write_text("defaults: [wheeled, _self_]\nalgo: {batch_size: 77}")
    output = run_expecting_success("--config-dir", "family", "env.family=mine", "--show").out
    assert "batch_size: 77" in output and "action_repeat: 4" in output
