"""What a command imports ahead of its use, and what freezing those imports must not change."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import TINY_RUN, read_summary, start_process, wait_until

UNCLOSED_FILE_ENV = """
import gymnasium

LOG = open("log.txt", "w")
LOG.write("buffered")
gymnasium.register("Logged-v0", lambda: gymnasium.make("Pendulum-v1"), max_episode_steps=5)
"""


@pytest.mark.slow
def test_unclosed_file_of_user_module_is_flushed_at_exit():
    Path("logged_env.py").write_text(UNCLOSED_FILE_ENV)
    process = start_process("algo=ppo", "env=Gym", "env.id=logged_env:Logged-v0", *TINY_RUN, "hydra.run.dir=run")
    error_output = process.communicate()[1]
    assert process.returncode == 0, error_output
    assert "leaked" not in error_output  # nanobind's report of extension objects that outlive the interpreter.
    assert Path("log.txt").read_text() == "buffered"
    assert Path("run/curves.png").exists()


@pytest.mark.slow
def test_interrupt_during_imports_is_recorded():
    process = start_process("hydra.run.dir=run")
    wait_until(Path("run/config.yaml").exists)
    wait_until(lambda: "libtorch" in Path(f"/proc/{process.pid}/maps").read_text())
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert (process.returncode, read_summary("run")["status"]) == (130, "interrupted")


def test_joblib_workers_import_no_settings():
    program = "import sys, cpid.cli.launch; assert not {'pandas', 'pydantic', 'gymnasium'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
