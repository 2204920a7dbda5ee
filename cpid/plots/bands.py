"""The spread over seeds that a band or an error bar shows."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from cpid.core import stats
from cpid.plots.grouping import SeedGroup
from cpid.plots.options import Band

BAND_DESCRIPTIONS = {
    Band.CI: "95% interval",
    Band.SEM: "± standard error",
    Band.STD: "± standard deviation",
    Band.RANGE: "range of seeds",
}


def resolve_band(band: Band, groups: Iterable[SeedGroup]) -> Band:
    """Replace `Band.AUTO` by one kind of band for all the `groups` of a figure."""
    if band != Band.AUTO:
        return band
    # The 95% interval of two seeds is 12.7 times as wide as their range.
    return Band.RANGE if any(len(group.finished_runs) == 2 for group in groups) else Band.CI


def compute_band(samples: np.ndarray, band: Band) -> np.ndarray:
    """Return the mean, low and high of `samples` over their first axis. Low and high are NaN for a single sample."""
    mean, sample_count = samples.mean(axis=0), len(samples)
    if sample_count < 2 or band == Band.NONE:
        return np.array([mean, mean * np.nan, mean * np.nan])
    if band == Band.RANGE:
        return np.array([mean, samples.min(axis=0), samples.max(axis=0)])
    std = samples.std(axis=0, ddof=1)
    half_width = {
        Band.CI: stats.compute_half_width(std, sample_count),
        Band.SEM: std / math.sqrt(sample_count),
        Band.STD: std,
    }[band]
    return np.array([mean, mean - half_width, mean + half_width])


def estimate_result(group: SeedGroup, key: str, band: Band) -> dict[str, float]:
    """Return the mean of the summary's `key` over finished seeds, with `KEY_low` and `KEY_high`, or NaNs.

    A single seed has the 95% interval of its own test episodes, if its summary has one.
    """
    summaries = [run.summary for run in group.finished_runs if run.summary.get(key) is not None]
    mean, low, high = compute_band(np.array([summary[key] for summary in summaries] or [np.nan], float), band)
    if len(summaries) == 1 and band != Band.NONE:
        low, high = summaries[0].get(f"{key}_interval") or (low, high)
    return {key: mean, f"{key}_low": low, f"{key}_high": high}


def describe_band(band: Band, groups: Sequence[SeedGroup], noun: str = "bands") -> str:
    """Return a note for the legend, such as "bands: 95% interval", or "" if none of `groups` has a band."""
    has_logged_interval = band == Band.CI and any(group.config.get("algo.runs", 1) > 1 for group in groups)
    has_band = has_logged_interval or any(len(group.finished_runs) > 1 for group in groups)
    return f"{noun}: {BAND_DESCRIPTIONS[band]}" if has_band and band != Band.NONE else ""
