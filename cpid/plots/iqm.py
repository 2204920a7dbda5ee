"""The interquartile mean (IQM) of scores over tasks and seeds, with a 95% confidence interval.

With T tasks and n_t seeds on task t, each score has weight 1 / (T n_t), so that the tasks count equally. The IQM θ is
the mean of the middle half of that weight. Let θ_ti be the IQM without seed i of task t, and h_t the number of task t's
scores that are not trimmed:

    v_t = (n_t − 1) Var_i(θ_ti)                       the task's jackknife variance
    ν = (Σ v_t)² / Σ (v_t² / max(h_t − 1, 1))         Welch–Satterthwaite, with Yuen's degrees of freedom
    m = t_ν(0.975) √(Σ v_t)
    interval = [2θ − max θ_ti − m, 2θ − min θ_ti + m]

The reflected leave-one-out estimates allow for skewness, and for the bias of trimming a small sample. A bootstrap
interval is too narrow here: a resample of two or three seeds understates their variance and cannot leave their range.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def _compute_trimmed_weights(scores_by_task: Sequence[np.ndarray]) -> np.ndarray:
    """Return each score's weight in the IQM, in concatenation order. The weights sum to 1 over the last axis."""
    seed_counts = np.array([scores.shape[-1] for scores in scores_by_task])
    weights = np.repeat(1 / (len(seed_counts) * seed_counts), seed_counts)
    order = np.concatenate(scores_by_task, axis=-1).argsort()
    sorted_weights = 2 * np.diff(weights[order].cumsum(axis=-1).clip(0.25, 0.75), prepend=0.25)
    return np.take_along_axis(sorted_weights, order.argsort(), axis=-1)


def compute_iqm(scores_by_task: Sequence[np.ndarray]) -> np.ndarray:
    """Return the IQM, of shape (...), of `scores_by_task`, which has an array of shape (..., seeds) for each task."""
    return np.vecdot(_compute_trimmed_weights(scores_by_task), np.concatenate(scores_by_task, axis=-1))


def compute_iqm_interval(scores_by_task: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of the 95% interval of `compute_iqm(scores_by_task)`, or NaNs if a task has a single seed."""
    iqm, seed_counts = compute_iqm(scores_by_task), np.array([scores.shape[-1] for scores in scores_by_task])
    if seed_counts.min() < 2:
        return iqm * np.nan, iqm * np.nan
    leave_one_out = [
        [
            compute_iqm([*scores_by_task[:task], np.delete(scores, seed, axis=-1), *scores_by_task[task + 1 :]])
            for seed in range(scores.shape[-1])
        ]
        for task, scores in enumerate(scores_by_task)
    ]
    variances = (seed_counts - 1) * np.stack([np.var(estimates, axis=0) for estimates in leave_one_out], axis=-1)
    is_retained = _compute_trimmed_weights(scores_by_task) > 1e-9  # Rounding can leave a trimmed weight above 0.
    retained_counts = np.add.reduceat(is_retained, seed_counts.cumsum() - seed_counts, axis=-1)
    variance = variances.sum(axis=-1)
    with np.errstate(invalid="ignore"):
        degrees_of_freedom = variance**2 / (variances**2 / np.maximum(retained_counts - 1, 1)).sum(axis=-1)
    margin = np.where(variance > 0, stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variance), 0)
    deviations = iqm - np.concatenate(leave_one_out)
    return iqm + deviations.min(axis=0, initial=0) - margin, iqm + deviations.max(axis=0, initial=0) + margin
