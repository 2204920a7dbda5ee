"""Determines which settings vary among runs, and groups the seeds of each configuration."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cpid.core.status import RunStatus
from cpid.plots.labels import (
    COMPONENT_KEYS,
    LSTM_NAME,
    LSTM_SIZE,
    METHOD_KEYS,
    NAME_KEYS,
    format_display_settings,
    format_settings,
)
from cpid.plots.loading import GAIN_KEYS, INITIAL_LAMBDA, VI_GAINS, Run, is_problem_key

# Labels show these even if they vary only with the algo, unless it is the algo's family that determines them.
_FAMILY_DEFAULT_KEYS = ("total_steps", "discount", INITIAL_LAMBDA, "algo.calibrate")


@dataclass(eq=False)
class SeedGroup:
    """The runs of one configuration, one for each seed."""

    runs: list[Run]
    values: dict[str, Any]
    """The values of the settings that vary among the groups."""
    label_values: dict[str, Any]
    """The settings that the group's label shows."""
    duplicate_runs: list[Run] = field(default_factory=list)
    """Runs that are excluded because a more complete run has the same seed."""
    missing_seed_count: int = 0
    """The number of seeds that it lacks, compared with the other groups on its problem."""

    @property
    def config(self) -> dict[str, Any]:
        """The config of the first seed."""
        return self.runs[0].config

    @property
    def finished_runs(self) -> list[Run]:
        """The runs whose status is `finished`."""
        return [run for run in self.runs if run.status == RunStatus.FINISHED]

    @property
    def is_complete(self) -> bool:
        """Whether every seed is present and finished."""
        return len(self.finished_runs) == len(self.runs) + self.missing_seed_count

    def format_label(self, omitted_keys: Collection[str] = (), mathtext: bool = False) -> str:
        """Return the group's label without `omitted_keys`. `mathtext` formats it for Matplotlib."""
        values = {key: value for key, value in self.label_values.items() if key not in omitted_keys}
        return format_settings(values or {"algo": self.config["algo"]}, mathtext)

    def format_method(self) -> str:
        """Return the part of the group's label that names its method, as a legend shows it."""
        values = {key: value for key, value in self.label_values.items() if key in METHOD_KEYS}
        return format_display_settings(values or {"algo": self.config["algo"]})


def format_excluded_runs(groups: Sequence[SeedGroup], with_missing: bool = True) -> str:
    """Return the counts of the runs that no mean includes, such as "2 failed, 1 missing"."""
    counts = Counter(run.status for group in groups for run in group.runs if run.status != RunStatus.FINISHED)
    counts["missing"] = sum(group.missing_seed_count for group in groups) if with_missing else 0
    counts["repeated"] = sum(len(group.duplicate_runs) for group in groups)
    return ", ".join(f"{run_count} {status}" for status, run_count in counts.items() if run_count)


def _varies_given(key: str, given_keys: Sequence[str], runs: Iterable[Run]) -> bool:
    """Return whether two runs with equal values of `given_keys` differ in `key`. An absent key counts as null."""
    first_values: dict[tuple[Any, ...], Any] = {}
    for run in runs:
        if not run.has_setting(key):
            continue
        value = run.settings.get(key)
        if first_values.setdefault(tuple(map(run.settings.get, given_keys)), value) != value:
            return True
    return False


def _get_context_keys(key: str) -> tuple[str, ...]:
    """Return the settings that determine whether `key` applies to a run."""
    task_keys = ("task", "env", "env.id", "env.function", "env.path")
    return task_keys if is_problem_key(key) else (*task_keys, "algo", "gains", *COMPONENT_KEYS)


def find_varying_keys(runs: Sequence[Run]) -> list[str]:
    """Return the settings that distinguish the configurations among `runs`, in display order."""
    values = defaultdict[str, set[Any]](set)
    for run in runs:
        for key, value in run.settings.items():
            values[key].add(value)
    keys = [key for key in values if len(values[key]) > 1]
    # A setting with one value varies if it is null in a run to which it applies. A null component is the built-in one.
    optional_keys = [key for key in values if key not in keys]
    keys += [key for key in ("label", *COMPONENT_KEYS) if key in optional_keys and _varies_given(key, (), runs)]
    for key in optional_keys:
        if key not in keys and (_varies_given(key, keys, runs) or _varies_in_context(key, runs)):
            keys.append(key)
    if all(run.kind == "deep" for run in runs):
        keys = [key for key in keys if not _is_implied_by_names(key, runs)]
    return sorted(keys, key=_get_display_order)


def _varies_in_context(key: str, runs: Sequence[Run]) -> bool:
    return any(
        _varies_given(key, _get_context_keys(key), (run for run in runs if run.kind == kind))
        for kind in {run.kind for run in runs}
    )


def _is_implied_by_names(key: str, runs: Sequence[Run]) -> bool:
    """Return whether `key` varies only with the algo, the env and `network=lstm`, as their defaults do."""
    if key == "algo.calibrate" and len({run.settings[key] for run in runs if key in run.settings}) > 1:
        return False  # It determines which policy the results describe.
    if key in ("discount", INITIAL_LAMBDA):
        return not _varies_given(key, ("env",), (run for run in runs if key in run.settings))
    if key in (*NAME_KEYS, LSTM_SIZE) or is_problem_key(key):
        return False
    has_lstm = any(run.settings.get("network") == LSTM_NAME for run in runs)
    return not _varies_given(key, ("algo", "env", *["network"] * has_lstm), runs)


def find_family_keys(runs: Sequence[Run]) -> list[str]:
    """Return the settings that differ between the algorithm families on some env, and within no family on any env."""
    keys = []
    for key in _FAMILY_DEFAULT_KEYS:
        entries = {(run.env_name, run.family, run.settings[key]) for run in runs if run.family and key in run.settings}
        is_constant_within_family = len({(env, family) for env, family, _ in entries}) == len(entries)
        differs_on_env = len({(env, value) for env, _, value in entries}) > len({env for env, _, _ in entries})
        keys += [key] * (is_constant_within_family and differs_on_env)
    return keys


def _get_display_order(key: str) -> tuple[bool, ...]:
    return "." in key, key != "label", key != "algo", key not in NAME_KEYS


def _find_varying_values(runs: Sequence[Run]) -> dict[Run, dict[str, Any]]:
    """Return each run's values of `find_varying_keys(runs)`. A null is included where a comparable run sets the key."""

    def get_context(run: Run, key: str) -> tuple[Any, ...]:
        return key, *map(run.settings.get, _get_context_keys(key))

    keys = find_varying_keys(runs)
    contexts = {get_context(run, key) for run in runs for key in keys if key in run.settings and key not in NAME_KEYS}
    return {
        run: {
            key: run.settings.get(key)
            for key in keys
            if key in run.settings or (key in run.null_keys and get_context(run, key) in contexts)
        }
        for run in runs
    }


def _find_label_values(values: Mapping[Run, dict[str, Any]]) -> dict[Run, dict[str, Any]]:
    """Return the settings that each run's label shows, given those that vary."""
    runs_by_label, label_values = defaultdict[str | None, list[Run]](list), {}
    for run in values:
        runs_by_label[run.config.get("label")].append(run)
    method_varies = any(key in run_values for run_values in values.values() for key in ("label", *COMPONENT_KEYS))
    family_keys = find_family_keys(list(values))
    for label, runs in runs_by_label.items():
        # A `label` names a method, so it replaces the method's settings that are constant among its runs.
        values_within_label = values if label is None else _find_varying_values(runs)
        for run in runs:
            shown = values_within_label[run] | {key: value for key, value in values[run].items() if is_problem_key(key)}
            if label is not None:
                shown["label"] = label
            elif method_varies and all(shown.get(key, LSTM_NAME) == LSTM_NAME for key in COMPONENT_KEYS):
                shown["algo"] = run.config["algo"]  # Only a custom component's name replaces it.
            shown = {key: value for key, value in shown.items() if key not in family_keys}
            label_values[run] = _simplify_label_values(shown, run)
    return label_values


def _simplify_label_values(values: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """Return `values` in display order, without those that the others imply for `run`."""
    values = {key: value for key, value in values.items() if key.removeprefix("env.") not in run.task_overrides}
    rule = run.settings.get("gains")
    if "algo" in values and rule not in (None, "fixed"):
        values["gains"] = rule
    if values.get("gains") == "fixed" and not values.keys().isdisjoint(GAIN_KEYS):
        del values["gains"]
    if values.get("gains") == "adaptive" and VI_GAINS.items() <= run.config.items():
        values = {key: value for key, value in values.items() if key not in GAIN_KEYS}
    return {key: values[key] for key in sorted(values, key=_get_display_order)}


def group_seeds(runs: Sequence[Run]) -> list[SeedGroup]:
    """Return a `SeedGroup` for each configuration among `runs`, sorted by the values that vary. Labels are unique."""
    keys, values = find_varying_keys(runs), _find_varying_values(runs)
    label_values = _find_label_values(values)
    runs_by_values = dict[tuple[Any, ...], dict[int, list[Run]]]()
    for run in runs:
        runs_by_seed = runs_by_values.setdefault((run.is_controller, *map(run.settings.get, keys)), {})
        runs_by_seed.setdefault(run.config["seed"], []).append(run)
    groups = []
    for _, runs_by_seed in sorted(runs_by_values.items(), key=lambda item: list(map(get_sort_key, item[0]))):
        replicates = [_sort_by_progress(runs_by_seed[seed]) for seed in sorted(runs_by_seed)]
        first_run, duplicates = replicates[0][0], [run for seed_runs in replicates for run in seed_runs[1:]]
        groups.append(
            SeedGroup(
                [seed_runs[0] for seed_runs in replicates], values[first_run], label_values[first_run], duplicates
            )
        )
    # Distinct settings can format identically, as `label=CPO` and `algo=cpo` do.
    label_counts = Counter(labels := [seed_group.format_label(mathtext=True) for seed_group in groups])
    for seed_group, label in zip(groups, labels, strict=True):
        if label_counts[label] > 1:
            seed_group.label_values["run"] = str(seed_group.runs[0].directory.path)
    for problem_groups in partition_by_problem(group for group in groups if not group.runs[0].is_controller):
        _count_missing_seeds(problem_groups)
    return groups


def _sort_by_progress(runs: list[Run]) -> list[Run]:
    if len(runs) == 1:
        return runs  # Avoids reading its metrics.
    return sorted(runs, key=lambda run: (run.status == RunStatus.FINISHED, len(run.metrics)), reverse=True)


def partition_by_problem(groups: Iterable[SeedGroup], ignored_keys: Collection[str] = ()) -> list[list[SeedGroup]]:
    """Split `groups` into lists with the same problem and budget, apart from the settings `ignored_keys`."""
    groups_by_problem = defaultdict[frozenset[tuple[str, Any]], list[SeedGroup]](list)
    for seed_group in groups:
        problem_id = frozenset(item for item in seed_group.runs[0].problem_id if item[0] not in ignored_keys)
        groups_by_problem[problem_id].append(seed_group)
    return list(groups_by_problem.values())


def _count_missing_seeds(groups: Sequence[SeedGroup]) -> None:
    expected_count = max(len(seed_group.runs) for seed_group in groups)
    if groups[0].runs[0].seed_selects_mdp:
        # Each seed is a different MDP, so equal counts are not enough.
        expected_count = len({run.config["seed"] for seed_group in groups for run in seed_group.runs})
    for seed_group in groups:
        seed_group.missing_seed_count = expected_count - len(seed_group.runs)


def get_sort_key(value: Any) -> tuple[Any, ...]:
    """Return a key that orders null, then numbers, then strings, with each baseline before its PID variant."""
    if isinstance(value, str):
        return 2, value.startswith("pid_"), value
    return (0,) if value is None else (1, value)
