"""Write docs/settings.md from the typed settings.

python scripts/docs/write_settings_page.py
"""

import json
from pathlib import Path

from cpid.config import validation
from cpid.config.session import Session
from cpid.safe_rl import env_config

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "settings.md"
MARKER = "<!-- scripts/docs/write_settings_page.py writes the rest of this page. -->\n"
FAMILY_NAMES = "wheeled", "legged", "velocity", "own"
FAMILIES = """These override the defaults above, which apply where a cell is empty.
Point, Car and Racecar are `wheeled`. Ant and Doggo on the navigation tasks are `legged`.
The files in `conf/env/family/` also have a few exceptions: Ant trains with no action repeat and less noise,
and [some baselines](baselines.md) have settings of their own."""


def format_settings_table(models: dict[str, type], prefix: str = "") -> str:
    """List the settings of some related runs, naming the runs wherever not all of them have one."""
    labels_by_row: dict[tuple[str, str, str], list[str]] = {}
    for label, model in models.items():
        for key, field in validation.get_fields(model, prefix).items():
            if field.description:
                default = "" if field.is_required() or "Default:" in field.description else field.default
                formatted_default = "" if default == "" else f"`{json.dumps(default).replace(chr(34), '')}`"
                labels_by_row.setdefault((key, formatted_default, field.description), []).append(f"`{label}`")
    lines = ["| Setting | Default | Meaning | Only for |", "|---|---|---|---|"]
    for (key, default, meaning), labels in sorted(labels_by_row.items(), key=lambda row: row[0][0].startswith("algo.")):
        lines.append(f"| `{key}` | {default} | {meaning} | {', '.join(labels) if len(labels) < len(models) else ''} |")
    return "\n".join(lines)


def get_tabular_models(*algos: str) -> dict[str, type]:
    return {algo: validation.TABULAR_ALGOS[algo] for algo in algos}


def format_families_table(algo_family: str) -> str:
    with Session().activate_hydra() as session:
        files = {name: session.load_family(name) for name in FAMILY_NAMES}
    flattened = {
        name: {key: value for key, value in file.items() if key not in ("on_policy", "off_policy", "when")}
        | file.get("when", {}).get(f"algo={algo_family}", {})
        | {f"algo.{key}": value for key, value in file[algo_family].items()}
        for name, file in files.items()
    }
    lines = [f"| Setting | {' | '.join(f'`{name}`' for name in flattened)} |", "|---" * (1 + len(flattened)) + "|"]
    for key in {key: None for family in flattened.values() for key in family}:
        cells = [json.dumps(family.get(key, "")).replace('"', "") for family in flattened.values()]
        lines.append(f"| `{key}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def build_page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").split(MARKER)[0]
    sections = {
        "Deep RL": format_settings_table(validation.DEEP_ALGOS),
        "Families": f"{FAMILIES}\n\n{format_families_table('on_policy')}"
        f"\n\nUnder [SAC](sac.md):\n\n{format_families_table('off_policy')}",
        "Planning on finite MDPs": format_settings_table(get_tabular_models("vi", "pid_vi", "policy_iteration")),
        "Constrained finite MDPs": format_settings_table(get_tabular_models("lagrangian", "pid_lagrangian")),
        "TD learning and Q-learning": format_settings_table(
            get_tabular_models("td", "pid_td", "q_learning", "pid_q_learning")
        ),
        "Envs": format_settings_table(
            {
                "Safety*": env_config.BuiltinEnvConfig,
                **validation.TABULAR_ENVS,
                "Gym in deep RL": env_config.GymEnvConfig,
            },
            "env.",
        ),
    }
    return introduction + MARKER + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
