import re
import runpy
import shlex
import sys
from pathlib import Path

import gymnasium
import pytest
from conftest import call_command

from cpid.config.compose import Composer
from cpid.safe_rl.settings import DeepRlSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert not [
        name for name in re.findall(r"\b(?:scripts|cpid|examples)/[\w/]+\.py", text) if not (ROOT / name).exists()
    ]


@pytest.fixture
def tiny_jobs(monkeypatch, run_sweeps_in_process):
    """Make every job of PPO tiny."""
    original_settings = Composer.compose_settings

    def compose_tiny_settings(composer, overrides):
        if not isinstance(defaults := original_settings(composer, overrides), DeepRlSettings):
            return defaults
        tiny_overrides = {"num_envs": 2, "algo.batch_size": 48, "algo.eval_episodes": 2, "total_steps": 96}
        return original_settings(composer, tiny_overrides | overrides)

    monkeypatch.setattr(Composer, "compose_settings", compose_tiny_settings)
    yield
    for module in ("heater", "courier", "my_rules"):
        sys.modules.pop(module, None)
        gymnasium.registry.pop(f"{module.title()}-v0", None)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "bash")], ids=lambda page: page.name)
def test_page_commands_run_in_order(page, tiny_jobs):
    text = page.read_text(encoding="utf-8")
    for name, content in re.findall(r"Save\sthis\sas\s`(.*?)`:\n\n```\w+\n(.*?)```", text, re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")
    pattern = r"^(?:scripts/dev )?(?:cpid-(\w+)|python(?= \w+\.py$)) (.*)"
    commands = re.findall(pattern, "".join(find_code_blocks(page, "bash")), re.M)
    assert commands or "python scripts/" in text
    for command, arguments in commands:
        if not command:  # A script that the page has saved.
            runpy.run_path(arguments, run_name="__main__")
            continue
        shortened = re.sub(r"(total_steps=\d)e\d", r"\1e2", re.sub(r"--episodes \d+", "--episodes 2", arguments))
        shortened = shortened.replace(
            "experiment=baselines", "experiment=baselines env=SafetyPointGoal1 algo=cpo seed=0"
        )
        result = call_command({"eval": "evaluate"}.get(command, command), *shlex.split(shortened))
        assert result.code == 0, result.out + result.err
        assert Path(result.out.splitlines()[-1].removeprefix("Results are in ")).exists()


def test_python_examples_run(tiny_jobs):
    examples = [
        block
        for name in ("python", "planning", "environments", "physics")
        for block in find_code_blocks(ROOT / "docs" / f"{name}.md", "python")
    ]
    assert len(examples) >= 4
    for example in examples:
        exec(example, {})
