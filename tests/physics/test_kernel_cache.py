import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from cpid.core.jit import get_target_cpu


def test_target_cpu_matches_numba():
    assert get_target_cpu() == numba.core.registry.cpu_target.target_context.codegen().magic_tuple()[1:]


@pytest.mark.parametrize("variable", [pytest.param("NUMBA_CPU_NAME", marks=pytest.mark.slow), "NUMBA_CPU_FEATURES"])
def test_cpu_types_share_no_cache_file(variable):
    Path("module.py").write_text("from cpid.core.jit import kernel\n@kernel\ndef one(): return 1\none()")
    name, features = get_target_cpu()
    host = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": "cache"}
    for environment in (host, host | {variable: "generic" if variable == "NUMBA_CPU_NAME" else ""}):
        subprocess.run([sys.executable, "module.py"], env=environment, check=True)
    assert len(list(Path("cache").rglob("*.nbi"))) == 2
