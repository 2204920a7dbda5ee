"""A run directory from a stranger executes nothing that it names, unless the user trusts it."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import CUSTOM_ENV_RUN, call_command, run_expecting_error, run_expecting_success
from torch import nn

import cpid
from cpid.runs.run_directory import RunDirectory
from cpid.safe_rl.traced_network import TracedNetwork, find_unlisted_operation, trace_network

pytestmark = pytest.mark.usefixtures("skip_run_plot")
MARKER = Path("executed")
NESTED_TARGET = {"_target_": "custom_components.GatedNetwork", "width": {"_target_": "os.mkdir", "path": str(MARKER)}}


def edit_checkpoint(edit):
    directory = RunDirectory(Path("run"))
    checkpoint = directory.read_checkpoint()
    edit(checkpoint["config"], checkpoint["trainer"])
    directory.write_checkpoint(checkpoint)


def create_custom_env_run():
    run_expecting_success(*(text for text in CUSTOM_ENV_RUN if "hidden" not in text), "hydra.run.dir=run")


def assert_trust_is_required(*flags):
    assert "--trust-code" in run_expecting_error("run", *flags, command="evaluate")
    assert not MARKER.exists()


def test_network_target_is_not_called():
    create_custom_env_run()
    edit_checkpoint(lambda config, state: config.update(network=NESTED_TARGET))
    with pytest.raises(ValueError, match="trust_code=True"):
        cpid.load_policy("run")
    assert_trust_is_required()
    assert_trust_is_required("--export", "policy.onnx")


def test_trusted_run_constructs_its_network():
    create_custom_env_run()
    expected = cpid.load_policy("run", seed=0)([0.5])
    edit_checkpoint(lambda config, state: config.update(network={"_target_": "cpid.safe_rl.networks.Mlp"}))
    assert cpid.load_policy("run", seed=0, trust_code=True)([0.5]) == expected
    assert call_command("evaluate", "run", "--trust-code").code == 0


@pytest.mark.parametrize("operation", ["aten.save.default", "aten._print.default", "aten.from_file.default"])
def test_operation_with_side_effect_is_rejected(operation):
    create_custom_env_run()
    graph = [["x", "input", None], ["y", operation, [[{"step": "x"}, str(MARKER)], {}]], ["z", "output", {"step": "x"}]]
    edit_checkpoint(lambda config, state: state.update(graph=graph))
    with pytest.raises(ValueError, match=operation):
        cpid.load_policy("run")([0.5])
    assert_trust_is_required()


@pytest.mark.parametrize("operation", ["aten.__class__.__init__", "load_library", "aten.add.Tensor.__call__"])
def test_attribute_path_is_not_an_operation(operation):
    with pytest.raises(ValueError, match="not an ATen operation"):
        TracedNetwork([["y", operation, [[], {}]]], {})


def test_stored_space_must_be_a_known_class():
    create_custom_env_run()
    edit_checkpoint(lambda config, state: state["spaces"].__setitem__(1, ["flatdim", {"space": 1}]))
    with pytest.raises(ValueError, match="unknown class"):
        cpid.load_policy("run")


def test_common_layers_are_on_the_allowlist():
    activations = [nn.ReLU(True), nn.ELU(), nn.GELU(), nn.SiLU(), nn.Mish(), nn.Softplus(), nn.PReLU(), nn.Softmax(1)]
    convolution = [nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 1), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)]
    norms = [nn.Flatten(), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(2, 8), nn.Dropout()]
    network = nn.Sequential(nn.Linear(3, 8), *activations, nn.LeakyReLU(), *convolution, *norms).eval()
    graph, inputs = trace_network(network, 3), torch.randn(5, 3)
    assert find_unlisted_operation(graph) is None
    traced = TracedNetwork(graph, {name: tensor.numpy() for name, tensor in network.state_dict().items()})
    np.testing.assert_allclose(traced(inputs), network(inputs).detach(), atol=1e-4)


def test_loading_does_not_import_env_module():
    create_custom_env_run()
    Path("payload.py").write_text(f"open('{MARKER}', 'w')")
    edit_checkpoint(lambda config, state: (config["env"].update(id="payload:X-v0"), state.update(spaces=[None, None])))
    with pytest.raises(ValueError, match="trust_code=True"):
        cpid.load_policy("run")
    assert_trust_is_required("--export", "policy.onnx")


@pytest.mark.parametrize("module", ["run.payload", "unittest.__main__"])
def test_evaluation_does_not_import_program_or_file_in_run(module):
    create_custom_env_run()
    Path("run/payload.py").write_text(f"open('{MARKER}', 'w')")
    edit_checkpoint(lambda config, state: config["env"].update(id=f"{module}:X-v0"))
    assert_trust_is_required()
    assert module not in sys.modules


@pytest.mark.parametrize("is_registered_id", [False, True])
def test_stored_interpreter_is_not_started(is_registered_id):
    interpreter = Path("python").absolute()
    interpreter.write_text(f"#!/bin/sh\ntouch {MARKER}\n")
    interpreter.chmod(0o755)
    if is_registered_id:
        create_custom_env_run()
        kwargs = {"engine": "official", "python": str(interpreter)}
        edit_checkpoint(lambda config, state: config["env"].update(id="cpid/SafetyPointGoal1-v0", kwargs=kwargs))
    else:
        shutil.copytree(Path(__file__).parents[1] / "runs/format_2/navigation", "run")
        edit_checkpoint(
            lambda config, _: (config.update(engine="official"), config["env"].update(python=str(interpreter)))
        )
    assert_trust_is_required()
    call_command("evaluate", "run", "--trust-code")
    assert MARKER.exists()


def test_environment_variable_reaches_env_only_with_trust(monkeypatch):
    create_custom_env_run()
    monkeypatch.setenv("API_TOKEN", str(MARKER))
    edit_checkpoint(lambda config, _: config["env"].update(kwargs={"close_marker": "${oc.env:API_TOKEN}"}))
    assert_trust_is_required()
    assert call_command("evaluate", "run", "--trust-code").code == 0
    assert list(Path().glob(f"{MARKER}_*"))
