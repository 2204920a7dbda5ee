"""`cpid-eval`: evaluate trained policies on fresh episodes, write those as a dataset, record a video, or export."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

lazy import numpy as np
lazy import pandas as pd

from cpid.cli import common as cli
from cpid.core.errors import UserError
from cpid.core.garbage_collection import freeze_imports
lazy from cpid.api import MAX_EPISODES, read_saved_policy
lazy from cpid.config.conditions import Condition, apply_condition, parse_conditions
lazy from cpid.core.files import format_directory_name, write_bytes, write_json
lazy from cpid.envs.video import record_video
lazy from cpid.plots import evaluation_report
lazy from cpid.plots.evaluation import EvaluationRecord
lazy from cpid.plots.tables import format_text
lazy from cpid.runs import evaluation_files
lazy from cpid.runs.progress import EvaluationProgress
lazy from cpid.runs.run_directory import CHECKPOINT_FILE, EVALUATION_FILE, RunDirectory
lazy from cpid.safe_rl.config import ActionMode
lazy from cpid.safe_rl.dataset import open_dataset
lazy from cpid.safe_rl.env_factory import BuiltinEnvFactory
lazy from cpid.safe_rl.export import export_onnx
lazy from cpid.safe_rl.inference import SavedPolicy
lazy from cpid.safe_rl.scoring import Score, ScoringOptions, StoredPolicyScorer
lazy from cpid.safe_rl.verdict import format_score_table

_INTRODUCTION = """\
Examples:
  cpid-eval outputs/NAME
  cpid-eval outputs/NAME --engine official --episodes 40
  cpid-eval outputs/NAME env.hazards=8,12,16
  cpid-eval outputs/SWEEP env.kwargs.demand=12
  cpid-eval outputs/NAME/snapshots --episodes 100 --dataset episodes.npz
  cpid-eval outputs/NAME --video episode.gif
  cpid-eval outputs/NAME --export policy.onnx

A run or a snapshot alone is evaluated with sampled and with mean actions, and the results are saved as evaluation.json.
Settings, several policies or a dataset give a table, in each policy's saved action mode, and leave that file as it is.
The tables, the episodes and the figures are written under DIR/evaluations."""


class PolicySource(NamedTuple):
    path: Path
    run: str = ""
    """Its name in a table of several runs."""
    method: str = ""
    is_in_series: bool = False
    """Whether it is one of several snapshots, which their steps identify."""


def main() -> None:
    cli.run_and_exit(_run_command)


def _parse_arguments() -> Namespace:
    parser = cli.CommandParser("cpid-eval", _INTRODUCTION)
    parser.add_argument("path", type=Path, metavar="DIR", help="a run, a sweep, a snapshot, or a run's snapshots/")
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="KEY=VALUE",
        help="env.NAME, env, engine, cost_limit, cost_measure or risk_level; a list a,b,c gives a row for each value",
    )
    parser.add_argument("--episodes", type=int, metavar="N", help="default: as in the run's final evaluation")
    parser.add_argument("--engine", choices=["fast", "official"], help="default: the one it was trained on")
    parser.add_argument("--seed", type=int, metavar="N", help="default: the run's")
    parser.add_argument("--out", type=Path, metavar="DIR", help="of the tables and figures")
    parser.add_argument("--dataset", type=Path, metavar="FILE", help="write the transitions as .npz, with DSRL's keys")
    parser.add_argument("--video", type=Path, metavar="FILE", help="record an episode as .gif or .mp4")
    parser.add_argument("--export", type=Path, metavar="FILE", help="write the policy as .onnx; alone, no scores")
    parser.add_argument(
        "--action-mode",
        choices=["deterministic", "stochastic"],
        help="of a table, --dataset, --video and --export; default: the saved one, which the run's verdict is about",
    )
    parser.add_argument("--trust-code", action="store_true", help="let the run execute any code that it names")
    arguments = parser.parse_intermixed_args()
    for name in ("path", "out", "dataset", "video", "export"):
        if path := vars(arguments)[name]:
            setattr(arguments, name, path.expanduser())
    if arguments.episodes is not None and not 1 <= arguments.episodes <= MAX_EPISODES:
        raise UserError(f"--episodes must be from 1 to {MAX_EPISODES:,}, got {arguments.episodes}")
    if arguments.seed is not None and arguments.seed < 0:
        raise UserError(f"--seed must be at least 0, got {arguments.seed}")
    if arguments.video and arguments.video.suffix.lower() not in (".gif", ".mp4"):
        raise UserError(f"--video must end in .gif or .mp4, got {arguments.video}")
    if arguments.export and arguments.export.suffix.lower() != ".onnx":
        raise UserError(f"--export must end in .onnx, got {arguments.export}")
    if arguments.engine and any(text.startswith("engine=") for text in arguments.settings):
        raise UserError("give --engine or engine=, not both")
    if arguments.dataset:
        evaluation_files.validate_dataset_path(arguments.dataset)
    if arguments.out:
        evaluation_files.validate_output_directory(arguments.out, "--out")
    return arguments


def _run_command() -> int:
    arguments = _parse_arguments()
    conditions, sources = parse_conditions(arguments.settings), _find_policies(arguments.path)
    is_one_policy = sources[0].path == arguments.path
    is_table = bool(arguments.settings or arguments.dataset or not is_one_policy)
    if arguments.action_mode and not (is_table or arguments.video or arguments.export):
        raise UserError("--action-mode is for tables, --dataset, --video and --export; these scores cover both modes")
    if (arguments.video or arguments.export) and not is_one_policy:
        raise UserError(f"--video and --export take one policy, such as {sources[0].path}")
    if arguments.video and len(conditions) > 1:
        raise UserError("--video takes one value for each setting")
    _preload_modules()
    mode = arguments.action_mode and ActionMode(arguments.action_mode)
    if arguments.export:
        _export_policy(arguments, mode)
        scoring_flags = arguments.episodes, arguments.engine, arguments.seed, arguments.video, arguments.out
        if not is_table and all(flag is None for flag in scoring_flags):
            return cli.print_result_path(arguments.export, 0)
    # Every run's settings and trust are checked before the first episode.
    jobs = [(source, _create_scorers(source, conditions, arguments)) for source in sources]
    first_scorer = jobs[0][1][0]
    if is_table:
        records, results_path = _evaluate_table(jobs, conditions, arguments, mode), None
    else:
        records, results_path = _compare_modes(first_scorer, arguments)
    report_directory = arguments.out or _choose_report_directory(arguments)
    try:
        if figure_names := evaluation_report.write_report(records, report_directory):
            print(f"Figures: {', '.join(str(report_directory / f'{name}.png') for name in figure_names)}")
        results_path = results_path or report_directory
    except OSError as error:
        if arguments.out:
            raise
        print(f"The tables and figures were not saved. {error.strerror}: {report_directory}; try --out DIR")
    if arguments.video:
        _record_video(first_scorer, mode, arguments.seed, arguments.video)
    return cli.print_result_path(results_path, 0) if results_path else 0


def _preload_modules() -> None:
    if "torch" not in sys.modules:
        with freeze_imports():
            import_module("cpid.safe_rl.scoring")
            import_module("cpid.plots.evaluation_report")


def _find_policies(path: Path) -> list[PolicySource]:
    if not path.is_dir() or RunDirectory(path).exists or (path / CHECKPOINT_FILE).exists():
        return [PolicySource(path)]
    if snapshots := evaluation_files.list_snapshots(path):
        return [PolicySource(snapshot, is_in_series=True) for snapshot in snapshots]
    sources = []
    for run_path, method in evaluation_report.label_runs(path).items():
        if (run_path / CHECKPOINT_FILE).exists():
            sources.append(PolicySource(run_path, run_path.relative_to(path).as_posix(), method))
        else:
            print(f"Skipping {run_path}, which has no checkpoint.", file=sys.stderr)
    if not sources:
        raise UserError(f"no run in {path} has a checkpoint yet")
    return sources


def _create_scorers(
    source: PolicySource, conditions: Sequence[Condition], arguments: Namespace
) -> list[StoredPolicyScorer]:
    stored, snapshot = read_saved_policy(source.path)
    engine = {"engine": arguments.engine} if arguments.engine else {}
    all_settings = [apply_condition(stored, engine | condition) for condition in conditions]
    untrusted_paths = [evaluation_files.find_run_directory(path) for path in {source.path, arguments.path}]
    return [
        StoredPolicyScorer(stored, snapshot, settings, untrusted_paths, arguments.trust_code)
        for settings in all_settings
    ]


def _create_record(source: PolicySource, condition: Condition, score: Score) -> EvaluationRecord:
    steps = {"steps": score.summary["steps"]} if source.is_in_series else {}
    return EvaluationRecord(source.run, source.method, steps | condition, score.summary, pd.DataFrame(score.episodes))


def _evaluate_table(
    jobs: Sequence[tuple[PolicySource, Sequence[StoredPolicyScorer]]],
    conditions: Sequence[Condition],
    arguments: Namespace,
    mode: ActionMode | None,
) -> list[EvaluationRecord]:
    """Print a row for each policy under each condition, and write the dataset of their episodes."""
    records: list[EvaluationRecord] = []
    row_count = len(jobs) * len(conditions)

    def show_status(description: str, total: int, completed: float) -> None:
        progress.show_status(f"{description}, row {len(records) + 1} of {row_count}", total, completed)

    with open_dataset(arguments.dataset) as dataset:
        options = ScoringOptions(arguments.episodes, arguments.seed, dataset, show_status)
        with closing(EvaluationProgress()) as progress:
            for source, scorers in jobs:
                for scorer, condition in zip(scorers, conditions, strict=True):
                    (score,) = scorer.score_policy(options, mode).values()
                    records.append(_create_record(source, condition, score))
        print("Means over the episodes, with 95% intervals, and quantiles of the episode cost:")
        print(format_text(evaluation_report.format_records(records)), flush=True)
    if dataset:
        print(f"Wrote {dataset.transition_count:,} transitions to {arguments.dataset}")
    return records


def _compare_modes(scorer: StoredPolicyScorer, arguments: Namespace) -> tuple[list[EvaluationRecord], Path | None]:
    """Print and save the scores in both action modes. Return that of the saved mode, and the file if it was written."""
    with closing(EvaluationProgress()) as progress:
        options = ScoringOptions(arguments.episodes, arguments.seed, None, progress.show_status)
        scores = scorer.score_policy(options, with_other_mode=True)
    saved_mode, path, settings = scorer.saved.action_mode, arguments.path, scorer.settings
    summary, summaries = scores[saved_mode].summary, {mode.label: score.summary for mode, score in scores.items()}
    print(f"{summary['episodes']:,} episodes of the policy after {summary['steps']:,} steps, with 95% intervals:")
    print(format_score_table(summaries, scorer.limits))
    if len(scores) < len(ActionMode):
        print("An episode with mean actions timed out.")
    print(f"The saved policy takes {saved_mode.label} actions.", flush=True)

    content: dict[str, Any] = {"env": settings.task_name, "engine": settings.engine}
    content["seed"] = settings.seed if arguments.seed is None else arguments.seed
    content |= {key: summary[key] for key in ("episodes", "steps", "action_mode", "evaluation_steps")}
    results_path = path / EVALUATION_FILE if path.is_dir() else path.with_suffix(".json")
    records = [_create_record(PolicySource(path), {}, scores[saved_mode])]
    try:
        write_json(results_path, content | summaries)
    except OSError as error:
        print(f"The scores were not saved. {error.strerror}: {results_path}")
        return records, None
    return records, results_path


def _choose_report_directory(arguments: Namespace) -> Path:
    """Name it after the arguments, so that it replaces only the report of the same command."""
    path = arguments.path
    root = evaluation_files.find_run_directory(path)
    is_file = not root.is_dir()
    segments = [] if root == path and not is_file else [path.stem]
    flags = {name: vars(arguments)[name] for name in ("engine", "episodes", "seed", "action_mode")}
    segments += [*arguments.settings, *(f"{name}={value}" for name, value in flags.items() if value is not None)]
    name = format_directory_name(segments) or "default"
    return (root.parent if is_file else root) / evaluation_files.REPORTS_DIRECTORY / name


def _export_policy(arguments: Namespace, mode: ActionMode | None) -> None:
    settings, snapshot = read_saved_policy(arguments.path)
    saved = SavedPolicy(
        settings.resolve_secrets() if arguments.trust_code else settings, snapshot, arguments.trust_code
    )
    model = export_onnx(saved.agent, saved.action_space, mode or saved.action_mode)
    arguments.export.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(arguments.export, model)


def _record_video(scorer: StoredPolicyScorer, mode: ActionMode | None, seed: int | None, path: Path) -> None:
    saved, factory, seed = scorer.saved, scorer.env_factory, scorer.settings.seed if seed is None else seed
    rng = np.random.default_rng(seed) if (mode or saved.action_mode) is ActionMode.STOCHASTIC else None
    env, overrides = (
        (factory.name, factory.task_overrides) if isinstance(factory, BuiltinEnvFactory) else (factory.env_spec, {})
    )
    states = saved.agent.create_states(1)

    def compute_actions(observations: np.ndarray, accumulated_costs: np.ndarray, masks: Any) -> np.ndarray:
        return saved.agent.act(observations, rng, accumulated_costs, masks, states).env_actions

    cost_names = list(saved.settings.limits) if saved.settings.observes_accumulated_cost else []
    record_video(env, compute_actions, seed, path, cost_names, **overrides)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
