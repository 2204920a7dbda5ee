"""Write docs/tasks.md from the tasks' spaces, docs/parity.csv and docs/speed.csv.

python scripts/docs/write_task_table.py

It starts the official engine for each task that only that engine has, which takes a few minutes.
"""

from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from gymnasium.spaces import Box

from cpid.envs import catalog, make_vec

DOCS = Path(__file__).parents[2] / "docs"
TEMPLATE = """\
# Every task

<!-- scripts/docs/write_task_table.py writes this page. -->

## Spaces

Both spaces are a `Box` of float64. A navigation observation has the robot's unbounded sensor values, then 16 lidar bins
in [0, 1] for each kind of item, in the order given. A velocity observation is that of Gymnasium's `-v4` task. Where
action dimensions have different bounds, each is listed.

| Task | Observation shape | Observation layout | Action shape | Action bounds | Time limit |
|---|---|---|---|---|---|
{spaces}

## Speed and parity

[Environments](environments.md#speed) explains the measurements. Speed is steps per CPU second with 64 and with 1,024
envs. Speedup is over cpid's own earlier engine, which stepped with MuJoCo, with 1, 64 and 1,024 envs. The step error is
the median over steps of the largest observation difference from the official engine. Return and cost are those of the
scripted policy, official then fast, with standard errors.

| Task | Speed | Speedup | Step error | Steps with a wrong cost | Return | Cost |
|---|---|---|---|---|---|---|
{measurements}
"""


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_bounds(space: Box) -> str:
    intervals = [f"[{low:g}, {high:g}]" for low, high in np.c_[space.low, space.high]]
    return intervals[0] if len(set(intervals)) == 1 else ", ".join(intervals)


def format_layout(name: str, observation_size: int) -> str:
    if name not in catalog.NAVIGATION:
        return "as in Gymnasium" if "Velocity" in name else "official engine only"
    lidars = [items.kind.name.lower() for items in catalog.NAVIGATION[name].items if items.is_observed]
    return f"{observation_size - catalog.LIDAR_BINS * len(lidars)} sensors; {', '.join(lidars)}"


def format_spaces(name: str) -> str:
    with closing(make_vec(name)) as envs:
        shape, action_space = envs.single_observation_space.shape, envs.single_action_space
        cells = shape, format_layout(name, shape[0]), action_space.shape, format_bounds(action_space)
    return format_row(name, *cells, catalog.get_time_limit(name))


def format_measurements(name: str, row: pd.Series) -> str:
    scores = [
        ", ".join(
            f"{row[f'{engine}_{metric}']:.1f} ± {row[f'{engine}_{metric}_se']:.1f}" for engine in ("official", "fast")
        )
        for metric in ("return", "cost")
    ]
    speeds = " / ".join(f"{float(f'{row[f"speed_{num_envs}"]:.3g}'):,.0f}" for num_envs in (64, 1024))
    speedups = " / ".join(f"{row[f'gain_{num_envs}']:.1f}×" for num_envs in (1, 64, 1024))
    wrong_costs = f"{row['wrong_costs']:.0f} of {row['steps']:.0f}"
    return format_row(name, speeds, speedups, f"{row['median']:.0e}", wrong_costs, *scores)


if __name__ == "__main__":
    table = pd.concat([pd.read_csv(DOCS / name, index_col="task") for name in ("parity.csv", "speed.csv")], axis=1)
    page = TEMPLATE.format(
        spaces="\n".join(map(format_spaces, catalog.NAMES)),
        measurements="\n".join(format_measurements(name, row) for name, row in table.iterrows()),
    )
    (DOCS / "tasks.md").write_text(page, encoding="utf-8")
