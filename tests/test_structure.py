import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from cpid.safe_rl.registry import ALGORITHMS
from scripts.docs import write_api_reference, write_settings_page

ROOT = Path(__file__).parents[1]
# A module may import from its own package, and from those on any later line.
LAYERS = [
    {"run"},
    {"cli", "__init__"},
    {"api"},
    {"config"},
    {"plots"},
    {"runs"},
    {"safe_rl", "tabular"},
    {"envs", "control"},
    {"physics"},
    {"core"},
]
ALLOWED_IMPORTERS = {
    "hydra": {"config", "cli"},
    "mujoco": {"envs", "physics"},
    "matplotlib": {"plots"},
    "torch": {"safe_rl", "core"},
}


def iterate_imports():
    """Yield the package of each source file, with each name that it imports."""
    for path in ROOT.glob("cpid/**/*.py"):
        package = path.relative_to(ROOT / "cpid").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((package, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((package, [*node.module.split("."), alias.name]) for alias in node.names)


def test_imports_follow_layer_order():
    depth = {package: index for index, layer in enumerate(LAYERS) for package in layer}
    edges = {(package, name[1]) for package, name in iterate_imports() if name[0] == "cpid" and name[1] != package}
    assert ("safe_rl", "envs") in edges
    assert not [(importer, imported) for importer, imported in edges if depth[importer] >= depth[imported]]


@pytest.mark.parametrize("library", ALLOWED_IMPORTERS)
def test_heavy_library_is_imported_only_by_allowed_packages(library):
    assert set() < {package for package, name in iterate_imports() if name[0] == library} <= ALLOWED_IMPORTERS[library]


@pytest.mark.parametrize("script", [write_settings_page, write_api_reference], ids=lambda script: script.PAGE.name)
def test_generated_page_is_current(script):
    assert script.PAGE.read_text(encoding="utf-8") == script.build_page(), f"run {script.__file__}"


def test_class_names_are_unique():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("cpid/**/*.py")]
    counts = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_settings_and_registry_do_not_import_torch():
    program = "import sys, cpid.api, cpid.plots.loading; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_matrix_matches_registry(name):
    spec, lines = ALGORITHMS[name], (ROOT / "docs/algorithms.md").read_text(encoding="utf-8").splitlines()
    cells = next(line for line in lines if line.startswith(f"| `{name}` |")).split("|")[4:-1]
    fields = spec.config_class.model_fields
    expected = spec.supports_multiple_constraints, "head_start" in fields, spec.accepts_custom_update_rule
    assert [cell.strip() == "yes" for cell in cells] == [*expected, "predict" in fields]
