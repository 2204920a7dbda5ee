import subprocess
import sys
from pathlib import Path

import pytest

from cpid.core import resources
from cpid.core.errors import UserError


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_cgroup_memory_limit(monkeypatch, line, file):
    (Path(file).parent / "step").mkdir(parents=True)
    (Path(file).parent / "step" / Path(file).name).write_text("max\n")
    Path(file).write_text("500000000\n")
    Path("cgroup").write_text(f"7:cpu:/\n{line}\n")
    monkeypatch.setattr(resources, "_PROCESS_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(resources, "_CGROUP_ROOT", Path())
    resources.require_memory(4e8, "this")
    with pytest.raises(UserError, match=r"that needs about 0\.6 GB of memory, and 0\.5 GB is available"):
        resources.require_memory(6e8, "that")


@pytest.mark.slow
def test_mdp_over_address_space_limit_is_rejected():
    command = [sys.executable, "-m", "cpid.run", "algo=pid_vi", "env=Garnet", "env.states=1e7"]
    result = subprocess.run(["sh", "-c", 'ulimit -v 5000000 && "$@"', "sh", *command], capture_output=True, text=True)
    assert result.returncode == 2
    assert "GB of memory" in result.stderr


@pytest.mark.slow
def test_kernel_cache_is_invalidated_by_sibling_file():
    header = "from cpid.core.jit import helper, kernel\n"
    Path("outer.py").write_text(header + "from inner import get_value\n@kernel\ndef call_helper(): return get_value()")

    def run_kernel(value):
        Path("inner.py").write_text(header + f"@helper\ndef get_value(): return {value}")
        code = "from outer import call_helper; print(call_helper(), len(call_helper.stats.cache_hits))"
        return subprocess.check_output([sys.executable, "-B", "-c", code], text=True).split()

    assert [run_kernel(value) for value in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
