"""Write docs/api.md from the docstrings of the public names.

python scripts/docs/write_api_reference.py
"""

import ast
import inspect
import textwrap
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
HEADER = "# API reference\n\n<!-- scripts/docs/write_api_reference.py writes this page from the docstrings. -->\n"
# Each public name, with the members of a class that are public too.
SECTIONS = {
    "Training and results": {
        "cpid.train": [],
        "cpid.Result": ["metrics", "summary", "policy", "folder"],
        "cpid.RunFailure": [],
        "cpid.evaluate": [],
        "cpid.EvaluationResult": ["summary", "episodes", "save_histogram"],
        "cpid.load": [],
        "cpid.load_results": [],
        "cpid.load_policy": [],
        "cpid.safe_rl.inference.LoadedPolicy": ["action_mode", "needs_cost", "reset"],
    },
    "Planning": {"cpid.solve": []},
    "Environments": {"cpid.envs.make": [], "cpid.envs.make_vec": []},
    "Multiplier rules": {
        "cpid.PIDMultiplier": ["update", "limit_at", "terms", "state_dict", "load_state_dict"],
        "cpid.control.constraint.MultiplierRule": ["update"],
    },
    "Update rules": {
        "cpid.safe_rl.updates.base.UpdateRule": ["improve"],
        "cpid.safe_rl.updates.interface.Update": [
            *("policy", "samples", "costs", "limits", "episode_length", "balances", "lambdas"),
            *("discount", "gae_lambda", "decay", "minibatches", "penalised", "weighted_cost", "excesses", "descend"),
        ],
        "cpid.safe_rl.updates.interface.Samples": ["observations", "actions", "advantages", "log_ratio"],
        "cpid.safe_rl.policy.Policy": ["distribution", "frozen"],
        "cpid.safe_rl.updates.ppo.Ppo": [],
    },
    "Networks": {"cpid.safe_rl.networks.Mlp": []},
    "Loggers": {
        "cpid.runs.loggers.Logger": ["log", "close"],
        "cpid.runs.loggers.RunInfo": ["folder", "group", "settings", "step"],
    },
}


def format_signature(node: ast.FunctionDef, name: str) -> str:
    parameters = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
    return f"{name}({parameters})" + (f" -> {ast.unparse(node.returns)}" if node.returns else "")


def format_member(class_node: ast.ClassDef, name: str) -> str:
    """Return a table row. A field's docstring is the string that follows it."""
    for node, next_node in pairwise([*class_node.body, None]):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            declaration, description = format_signature(node, name), ast.get_docstring(node) or ""
        elif isinstance(node, ast.AnnAssign) and node.target.id == name:
            declaration = f"{name}: {ast.unparse(node.annotation).strip("'")}"
            description = next_node.value.value if isinstance(next_node, ast.Expr) else ""
        else:
            continue
        cells = f"`{declaration}`", " ".join(description.split())
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    raise LookupError(f"{class_node.name} has no member {name}")


def format_entry(name: str, members: list[str]) -> str:
    (node,) = ast.parse(inspect.getsource(resolve_name(name))).body
    blocks = [f"### `{name}`"]
    if isinstance(node, ast.FunctionDef):
        signature = textwrap.fill(format_signature(node, node.name), 116, subsequent_indent="    ")
        blocks.append(f"```text\n{signature}\n```")
    # Markdown would join the lines of an Args or Returns section.
    for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
        blocks.append(f"```text\n{paragraph}\n```" if "\n    " in paragraph else paragraph)
    if members:
        rows = [format_member(node, member) for member in members]
        blocks.append("\n".join(["| Member | Description |", "|---|---|", *rows]))
    return "\n\n".join(filter(None, blocks))


def build_page() -> str:
    sections = (
        "\n\n".join([f"## {title}", *map(format_entry, entries, entries.values(), strict=True)])
        for title, entries in SECTIONS.items()
    )
    return HEADER + "".join(f"\n{section}\n" for section in sections)


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
