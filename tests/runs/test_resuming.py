"""A rejected resume changes no file, and results are kept until newer ones replace them."""

import errno
import fcntl
import shutil
import sys
from pathlib import Path

import pytest
from conftest import (
    CUSTOM_ENV_RUN,
    call_command,
    read_files,
    read_metrics,
    read_summary,
    run_expecting_error,
    run_expecting_success,
)

import cpid
from cpid.core import files
from cpid.core.errors import UserError
from cpid.runs.run_directory import RunDirectory
from cpid.safe_rl.trainer import DeepRlTrainer


@pytest.fixture(autouse=True)
def create_finished_run(_change_to_tmp_path, skip_run_plot):
    run_expecting_success(*CUSTOM_ENV_RUN, "total_steps=238", "hydra.run.dir=run")


def replace_in_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_extension_with_missing_env_changes_nothing(monkeypatch):
    before = read_files("run")
    monkeypatch.setitem(sys.modules, "known_envs", None)
    assert "cannot make env.id=known_envs:linear-v0: ModuleNotFoundError" in run_expecting_error(
        "resume=run", "total_steps=480"
    )
    assert read_files("run") == before
    assert "Return" in run_expecting_success("resume=run", "total_steps=238").out


@pytest.mark.parametrize("failing_method", ["load_state_dict", "run_iteration"])
def test_failed_extension_keeps_results_and_can_be_reverted(monkeypatch, failing_method):
    before, results = read_files("run"), read_summary("run")

    def raise_memory_error(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(DeepRlTrainer, failing_method, raise_memory_error)
        assert call_command("run", "resume=run", "total_steps=480").code == 1
    assert read_summary("run")["return"] == results["return"]
    if failing_method == "load_state_dict":
        assert read_files("run") == before
    else:
        assert call_command("evaluate", "run/snapshots/240.npz").code == 0
    run_expecting_success("resume=run", "total_steps=238")
    assert read_summary("run") == results


def test_length_must_be_at_least_steps_done(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DeepRlTrainer, "run_iteration", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        assert call_command("run", "resume=run", "total_steps=1e6").code == 130
    assert "cannot be less than the 238" in run_expecting_error("resume=run", "total_steps=200")
    run_expecting_success("resume=run", "total_steps=320")
    assert read_metrics("run")["steps"].tolist() == [80, 160, 240, 320]


def test_extension_of_locked_sweep_changes_nothing(run_sweeps_in_process):
    run_expecting_success("-m", *CUSTOM_ENV_RUN, "seed=0,1", "hydra.sweep.dir=sweep")
    before = read_files("sweep")
    for locked_path in ("sweep", "sweep/seed=1"):
        with files.lock_directory(Path(locked_path)):
            assert "another process" in run_expecting_error("resume=sweep", "total_steps=480")
        assert read_files("sweep") == before


@pytest.mark.parametrize(
    ("old", "new", "key"), [("kp: 0.1", "kp: 0.2", "kp=0.2"), ("clip: 0.2", "clip: 0.3", "algo.clip")]
)
def test_edited_config_is_rejected_with_key(old, new, key):
    replace_in_file("run/config.yaml", old, new)
    before = read_files("run")
    assert f"has been edited: it has {key}" in run_expecting_error("resume=run", "total_steps=480")
    assert read_files("run") == before


def test_editing_threads_or_comments_is_allowed():
    replace_in_file("run/config.yaml", "threads: null", "threads: 1  # on the laptop")
    run_expecting_success("resume=run", "total_steps=320")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
        lambda text: "My best run\n\n" + text.replace(",", "\t").replace("\n", "\n\n"),
        lambda text: text.upper(),
    ],
)
def test_metrics_resaved_by_spreadsheet_are_read_and_resumed(resave):
    before = read_metrics("run")
    Path("run/metrics.csv").write_text(resave(Path("run/metrics.csv").read_text()), newline="")
    assert read_metrics("run").equals(before)
    run_expecting_success("resume=run", "total_steps=320")
    assert read_metrics("run")[:3].equals(before) and len(read_metrics("run")) == 4


def test_missing_metrics_column_error():
    replace_in_file("run/metrics.csv", ",lambda,", ",multiplier,")
    assert "metrics.csv has lost its column lambda" in run_expecting_error("resume=run", "total_steps=320")


@pytest.mark.parametrize("content", ["", '{"format": 2, "sta', "[]"])
def test_corrupt_summary_is_rewritten(content):
    before = read_summary("run")
    Path("run/summary.json").write_text(content)
    assert call_command("evaluate", "run").code == 0
    run_expecting_success("resume=run")
    assert read_summary("run") == before


def test_evaluation_is_printed_before_video_or_write_errors(monkeypatch):
    Path("file").touch()
    result = call_command("evaluate", "run", "--video", "file/video.gif")
    assert result.code != 0 and "sampled actions" in result.out
    assert Path("run/evaluation.json").exists()

    def raise_read_only(descriptor):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("os.fsync", raise_read_only)
    result = call_command("evaluate", "run")
    assert result.code == 0 and "sampled actions" in result.out and "not saved" in result.out


def test_ffmpeg_failure_is_reported(monkeypatch):
    monkeypatch.setattr("imageio_ffmpeg.get_ffmpeg_exe", lambda: shutil.which("false"))
    result = call_command("evaluate", "run", "--video", "video.mp4")
    assert result.code != 0 and "Wrote" not in result.out and not Path("video.mp4").exists()


def test_lease_excludes_second_process_without_flock(monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    run_expecting_success("resume=run", "total_steps=320")
    with (
        files.lock_directory(Path("run")),
        pytest.raises(UserError, match="another process"),
        files.lock_directory(Path("run"), 0),
    ):
        pass
    assert RunDirectory(Path("run")).read_status() == "finished"


@pytest.mark.parametrize("status", ["finished", "interrupted"])
def test_deleted_checkpoint_does_not_restart_training(status):
    replace_in_file("run/summary.json", "finished", status)
    Path("run/checkpoint.npz").unlink()
    before = read_files("run")
    assert "checkpoint.npz is missing, and restarting" in run_expecting_error("resume=run", "total_steps=480")
    assert call_command("run", "resume=run").code == (0 if status == "finished" else 2)
    for total_steps in (238, 480):
        with pytest.raises(ValueError, match=r"checkpoint\.npz is missing"):
            cpid.train("Gym", overrides=[*CUSTOM_ENV_RUN[1:], f"total_steps={total_steps}"], folder="run")
    assert read_files("run") == before


def test_deleted_checkpoint_blocks_sweep_extension(run_sweeps_in_process):
    run_expecting_success("-m", "algo=vi", "seed=0,1", "max_iterations=3", "hydra.sweep.dir=sweep")
    Path("sweep/seed=1/checkpoint.npz").unlink()
    before = read_files("sweep")
    assert "checkpoint.npz is missing" in run_expecting_error("resume=sweep", "max_iterations=5")
    assert read_files("sweep") == before
