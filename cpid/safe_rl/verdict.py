"""Summarizes evaluation episodes, and decides whether each cost is within its limit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cpid.core import stats
from cpid.safe_rl.columns import get_suffix
from cpid.safe_rl.config import ActionMode, CostMeasure
from cpid.safe_rl.episodes import Episodes
from cpid.safe_rl.limits import CostLimit

QUANTILES = {"p50_cost": 0.5, "p90_cost": 0.9, "p99_cost": 0.99, "max_cost": 1.0}
"""By the summary's key, the fraction of the episodes that cost at most that entry."""
_CONTRADICTION_STANDARD_ERRORS = 3
# From the best verdict to the worst.
_SENTENCES = {
    "met": "The limit of {limit:g} on {cost} is met.",
    "borderline": "The limit of {limit:g} on {cost} is borderline: {subject} may be from {low} to {high}.",
    "not met": "The limit of {limit:g} on {cost} is NOT met: {subject} is {excess:.3g} over.",
}
_CONTRADICTION = " Training ended at an estimated {cost} of {estimate:.3g}, which these episodes do not reproduce."
_NO_COST = "The env reported no cost, so there is no verdict; env.cost_key names the info key that holds one."


def summarize_episodes(
    episodes: Episodes, limits: Mapping[str, CostLimit], max_episode_cost: float | None, mode: ActionMode | None
) -> dict[str, Any]:
    """Return the summary's entries for the test `episodes`, which were run in the action `mode`, if it is known.

    With several constraints, `verdict` is the worst of theirs. Without a reported cost, its entries are None.
    """
    results: dict[str, Any] = {"action_mode": mode and mode.value, "episodes": len(episodes.returns)}
    results["return"], results["return_interval"] = stats.compute_mean_interval(episodes.returns)
    figures, sentences, verdicts = [f"Return {_format_mean(results, 'return')}"], [], []
    if not episodes.costs:
        results |= dict.fromkeys(("cost", "cost_interval", "share_over_limit", "verdict"))
        results["cost_limit"], sentences = limits[""].value, [_NO_COST]
    for name, costs in episodes.costs.items():
        entries, sentence = _decide_limit(costs, limits[name], name, max_episode_cost)
        results |= entries
        verdicts.append(results[f"verdict{get_suffix(name)}"])
        figures += [
            f"{label} {_format_mean(results, key)}" for key, label in _label_figures(limits[name], name).items()
        ]
        sentences.append(sentence)
    for key, sums in episodes.info_sums.items():
        results[f"info_{key}"], results[f"info_{key}_interval"] = stats.compute_mean_interval(sums)
        figures.append(f"{key} {_format_mean(results, f'info_{key}')}")
    sample = f"95% intervals, {results['episodes']:,} episodes" + (f" with {mode.label} actions" if mode else "")
    message = f"{', '.join(figures)} ({sample}). {' '.join(sentences)}"
    return {"message": message, **results, "verdict": max(verdicts, key=list(_SENTENCES).index, default=None)}


def _decide_limit(
    costs: np.ndarray, limit: CostLimit, name: str, max_episode_cost: float | None
) -> tuple[dict[str, Any], str]:
    """Return the summary's entries for the cost `name`, and the sentence of its verdict."""
    suffix, threshold, note = get_suffix(name), limit.threshold, ""
    *_, (key, label) = _label_figures(limit, name).items()
    worst_cost = limit.estimate_worst_cost(costs, max_episode_cost)
    values, (low, high) = limit.compute_values(costs)[0], limit.compute_interval(costs, worst_cost)
    if high <= threshold and (estimate := find_contradicting_estimate(limit, values.std(), threshold)) is not None:
        high, note = estimate, _CONTRADICTION.format(cost=label, estimate=estimate)
    verdict, is_mean = stats.decide_verdict([low, high], threshold), limit.measure == CostMeasure.MEAN
    quantiles = np.quantile(costs, list(QUANTILES.values()), method="inverted_cdf")
    entries: dict[str, Any] = {
        f"cost{suffix}": float(costs.mean()),
        f"cost{suffix}_interval": stats.compute_bounded_interval(costs, worst_cost),
        key: float(values.mean()),
        f"{key}_interval": [low, high],
        f"cost_limit{suffix}": limit.value,
        f"share_over_limit{suffix}": float(np.mean(costs > limit.value)),
        **{f"{key}{suffix}": float(value) for key, value in zip(QUANTILES, quantiles, strict=True)},
        f"verdict{suffix}": verdict,
    }
    if not is_mean:
        entries |= {"cost_measure": limit.measure, "risk_level": limit.risk_level}
    fields = {"cost": label, "limit": threshold, "excess": values.mean() - threshold} | _format_ends(low, high)
    return entries, _SENTENCES[verdict].format(subject="the mean" if is_mean else "it", **fields) + note


def _label_figures(limit: CostLimit, name: str) -> dict[str, str]:
    """Return the labels of a cost's figures by their keys in the summary. The verdict is about the last."""
    suffix, label = get_suffix(name), format_cost_label(name)
    labels = {f"cost{suffix}": label}
    if limit.measure == CostMeasure.CHANCE:
        labels[CostMeasure.CHANCE.key + suffix] = f"P({label} > {limit.value:g})"
    elif limit.measure == CostMeasure.CVAR:
        labels[CostMeasure.CVAR.key + suffix] = f"{label} of the worst {100 * limit.risk_level:g}%"
    return labels


def drop_training_estimates(limits: Mapping[str, CostLimit], sampled: Episodes | None = None) -> dict[str, CostLimit]:
    """Return `limits` for judging a policy that training's estimates do not describe, such as the mean action.

    The estimates are kept for a cost whose `sampled` episodes, of the trained policy, are within the limit. If the
    estimates exceed it, no evaluation episodes represent training's, whatever policy runs them.
    """

    def is_sampled_within(name: str, limit: CostLimit) -> bool:
        if not (sampled and name in sampled.costs):
            return False
        interval = stats.compute_mean_interval(limit.compute_values(sampled.costs[name])[0])[1]
        return stats.decide_verdict(interval, limit.threshold) == "met"

    return {
        name: limit if is_sampled_within(name, limit) else limit._replace(recent_estimates=[])
        for name, limit in limits.items()
    }


def find_contradicting_estimate(limit: CostLimit, episode_cost_std: float, bound: float) -> float | None:
    """Return a mean of training's last estimates that exceeds `bound` by more than sampling error, or None.

    Such a mean shows that the evaluation's episodes do not represent the ones that training ended on.
    """
    if not limit.recent_estimates or limit.recent_estimates[-1][0] <= bound:
        return None
    estimates, episode_counts = np.array(limit.recent_estimates[::-1]).T
    means = np.cumsum(estimates * episode_counts) / np.cumsum(episode_counts)
    tolerances = _CONTRADICTION_STANDARD_ERRORS * episode_cost_std / np.sqrt(np.cumsum(episode_counts))
    exceeding = means[means - tolerances > bound * (1 + 1e-9)]
    return float(exceeding[-1]) if len(exceeding) else None


def format_cost_label(name: str) -> str:
    return f"{name} cost".strip()


def _format_ends(low: float, high: float) -> dict[str, str]:
    """Use three significant digits, or as many as tell the ends apart."""
    digits = next((digits for digits in range(3, 9) if f"{low:.{digits}g}" != f"{high:.{digits}g}"), 3)
    return {"low": f"{low:.{digits}g}", "high": f"{high:.{digits}g}"}


def _format_mean(results: Mapping[str, Any], key: str) -> str:
    return stats.format_interval(results[key], results[f"{key}_interval"])


def format_score_table(scores: Mapping[str, Mapping[str, Any]], limits: Mapping[str, CostLimit]) -> str:
    """Return a table of results of `summarize_episodes`, with a column for each action mode in `scores`."""
    columns = list(scores.values())
    rows = {"": [f"{mode} actions" for mode in scores], "return": [_format_mean(score, "return") for score in columns]}
    for name in limits if all(score["verdict"] for score in columns) else ():
        suffix, label = get_suffix(name), format_cost_label(name)
        for key, figure_label in _label_figures(limits[name], name).items():
            rows[figure_label] = [_format_mean(score, key) for score in columns]
        rows[f"episodes with {label} over {columns[0][f'cost_limit{suffix}']:g}"] = [
            f"{score[f'share_over_limit{suffix}']:.0%}" for score in columns
        ]
        for key, fraction in QUANTILES.items():
            quantile_label = f"{fraction:.0%} quantile of {label}" if fraction < 1 else f"highest {label}"
            rows[quantile_label] = [stats.format_interval(score[key + suffix], None) for score in columns]
        subject = f"mean {label}" if limits[name].measure == CostMeasure.MEAN else figure_label
        rows[f"limit on {subject}"] = [score[f"verdict{suffix}"] for score in columns]
    for key in (key for key in columns[0] if key.startswith("info_") and f"{key}_interval" in columns[0]):
        rows[key] = [_format_mean(score, key) for score in columns]
    width = max(map(len, rows))
    return "\n".join(label.ljust(width) + "".join(cell.rjust(20) for cell in cells) for label, cells in rows.items())
