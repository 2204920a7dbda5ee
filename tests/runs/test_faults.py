"""After a fault in any write, a resumed run has the metrics of an uninterrupted one."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import call_command, read_metrics, run_expecting_success

from cpid.runs import job
from cpid.runs.run_directory import RunDirectory

SETTINGS = "env=ChainWalk", "max_iterations=60"


@pytest.fixture(autouse=True)
def create_uninterrupted_run(_change_to_tmp_path, monkeypatch, skip_run_plot):
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", 0)
    run_expecting_success(*SETTINGS, "hydra.run.dir=uninterrupted")


@pytest.mark.slow
def test_resume_after_full_disk_at_each_write(monkeypatch):
    def make_failing_fsync(limit):
        write_counter = itertools.count()

        def fsync(descriptor):
            if next(write_counter) >= limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return fsync

    for limit in itertools.count(1):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", make_failing_fsync(limit))
            result = call_command("run", *SETTINGS, f"hydra.run.dir={limit}")
        if result.code == 0:
            break
        assert "free some space" in result.err
        run_expecting_success(f"resume={limit}")
        assert read_metrics(str(limit)).equals(read_metrics("uninterrupted"))
    assert limit > 8


@pytest.mark.slow
def test_resume_after_kill_during_checkpoint_write():
    code = """if True:
        import os, numpy
        from cpid.runs import job
        from cpid import run
        job.CHECKPOINT_SECONDS, save = 0, numpy.savez
        def save_or_exit(file, **arrays):
            if os.path.exists("killed/checkpoint.npz"):
                os.write(file.fileno(), b"PK")
                os._exit(9)
            save(file, **arrays)
        numpy.savez = save_or_exit
        run.main()"""
    assert subprocess.run([sys.executable, "-c", code, *SETTINGS, "hydra.run.dir=killed"]).returncode == 9
    assert RunDirectory(Path("killed")).read_checkpoint()["rows"] == 20 < len(read_metrics("killed"))
    run_expecting_success("resume=killed")
    assert read_metrics("killed").equals(read_metrics("uninterrupted"))
    assert not list(Path("killed").glob("*.partial"))
