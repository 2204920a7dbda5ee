import importlib.util
import json
from pathlib import Path

import pytest
from conftest import CUSTOM_ENV_RUN, read_metrics, read_summary, run_expecting_error, run_expecting_success
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cpid.runs import loggers

pytestmark = pytest.mark.usefixtures("run_sweeps_in_process")


def test_tensorboard_discards_rows_repeated_after_resume():
    run_expecting_success(*CUSTOM_ENV_RUN, "logger=tensorboard", "hydra.run.dir=run")
    saved_files = {name: Path("run", name).read_bytes() for name in ("checkpoint.npz", "config.yaml")}
    run_expecting_success("resume=run", "total_steps=400")
    for name, content in saved_files.items():  # Simulates a kill of that attempt before its first checkpoint.
        Path("run", name).write_bytes(content)
    run_expecting_success("resume=run", "total_steps=480")
    events, rows = EventAccumulator("run/tensorboard").Reload(), read_metrics("run")
    for column in ("cost", "reward_critic_loss", "cost_explained_variance", "entropy", "clip_fraction", "step_size"):
        assert [event.step for event in events.Scalars(column)] == rows["steps"].tolist()
        assert [event.value for event in events.Scalars(column)] == pytest.approx(rows[column].tolist(), rel=1e-5)
    assert b"kp: 0.1" in events.Tensors("settings")[-1].tensor_proto.string_val[0]


def test_wandb_config_group_and_run_id_across_resume(monkeypatch):
    import wandb

    for name, value in {"ERROR_REPORTING": "false", "MODE": "offline", "CACHE_DIR": "cache", "CONFIG_DIR": "."}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    calls, close = [], loggers.WandbLogger.close

    def record_close(self, outcome):
        calls.append((self.run.id, self.run.group, self.run.project, self.run.config["kp"], self.run.summary["steps"]))
        close(self, outcome)

    monkeypatch.setattr(loggers.WandbLogger, "close", record_close)
    try:
        run_expecting_success(
            "-m", *CUSTOM_ENV_RUN, "logger=wandb", "logger.project=mine", "kp=0.5", "hydra.sweep.dir=gains"
        )
        run_expecting_success("resume=gains", "total_steps=320")
    finally:
        wandb.teardown()
    assert calls == [(calls[0][0], "gains", "mine", 0.5, steps) for steps in (240, 320)]
    assert list(Path("gains/run/wandb").glob(f"offline-run-*/run-{calls[0][0]}.wandb"))


def test_logger_exception_does_not_stop_training():
    result = run_expecting_success(
        *CUSTOM_ENV_RUN, "logger._target_=custom_components.FileLogger", "logger.fail_at_row=2", "hydra.run.dir=run"
    )
    assert result.err.count("the dashboard is gone") == 1
    assert read_summary("run")["status"] == "finished" and len(read_metrics("run")) == 3
    assert Path("run/rows.txt").read_text().split() == ["80", json.dumps(read_metrics("run")["lambda"][0])]


def test_invalid_logger_is_rejected(monkeypatch):
    assert "did you mean logger=wandb" in run_expecting_error("logger=wand")
    assert "unexpected keyword argument 'color'" in run_expecting_error("logger=tensorboard", "logger.color=red")
    monkeypatch.setattr(loggers, "find_spec", lambda name: None if name == "wandb" else importlib.util.find_spec(name))
    assert '".[wandb]"' in run_expecting_error("logger=wandb")
