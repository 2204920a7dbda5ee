"""The trainer of `td`, `q_learning`, `pid_td` and `pid_q_learning`."""

import math
from typing import Any

import numpy as np
from scipy.stats.sampling import DiscreteAliasUrn

from cpid.core import stats
from cpid.core.resources import require_memory
from cpid.core.run_writer import RunWriter
from cpid.core.status import RunStatus
from cpid.tabular import problems
from cpid.tabular.learning import pid_td
from cpid.tabular.mdp.policies import get_pair_probabilities
from cpid.tabular.planning.gain_rules import GAIN_NAMES
from cpid.tabular.planning.pid_vi import DIVERGENCE_FACTOR
from cpid.tabular.planning.solver_factory import SolverFactory
from cpid.tabular.settings.td_learning import TdConfig
from cpid.tabular.thread_pool import KernelThreadPool

_SAMPLES_PER_CALL = 1_000_000
_SUMMARY_COLUMNS = ("steps", "error", "error_ci95", "relative_error", "relative_error_ci95")


class TdTrainer:
    """Runs `algo.runs` independent runs in one job, and logs their mean metrics."""

    def __init__(self, settings: TdConfig, threads: int) -> None:
        self.settings, self.problem = settings, problems.load_problem(settings)
        mdp, source_mdp, run_count = self.problem.mdp, self.problem.source_mdp, settings.algo.runs
        require_memory(run_count * len(mdp.rewards) * 100, f"algo.runs={run_count}")
        policy = self.problem.policy
        table = np.eye(len(source_mdp.action_names))[policy] if policy is not None and policy.ndim == 1 else policy
        self.transitions, probabilities = pid_td.list_transitions(
            source_mdp, None if table is None else get_pair_probabilities(source_mdp, table)
        )
        self.rng = np.random.default_rng(settings.seed)
        self.sampler = DiscreteAliasUrn(probabilities, random_state=self.rng)
        self.hyperparameters = pid_td.TdHyperparameters(settings.discount, **settings.get_kernel_hyperparameters())
        self.thread_pool = KernelThreadPool(min(threads, run_count), run_count * (settings.algo.log_every or 1))

        self.tables = np.zeros((run_count, pid_td.TABLE_COUNT, len(mdp.rewards)))
        self.visit_counts = np.zeros((run_count, mdp.state_count))
        self.gains = np.tile(np.array(settings.initial_gains), (run_count, 1))
        self.exact_values = SolverFactory(mdp, settings.discount).exact_values
        self.exact_table = mdp.compute_action_values(self.exact_values, settings.discount)
        self.steps, self.last_row = 0, dict[str, Any]()

    @property
    def diverged(self) -> bool:
        max_value = DIVERGENCE_FACTOR * self.problem.mdp.max_abs_reward / (1 - self.settings.discount)
        return not abs(self.tables[:, pid_td.X]).max() <= max_value

    @property
    def done(self) -> bool:
        return self.steps >= self.settings.total_steps or self.diverged

    def run_iteration(self) -> list[dict[str, Any]]:
        run_count, log_interval = len(self.gains), self.settings.algo.log_every or 1
        target_steps = min(self.steps + log_interval, self.settings.total_steps) if self.last_row else 0
        while self.steps < target_steps:
            sample_count = min(target_steps - self.steps, math.ceil(_SAMPLES_PER_CALL / run_count))
            samples = self.sampler.rvs((run_count, sample_count)).view(np.uint32)
            inputs = (samples, self.transitions, self.problem.mdp.pair_offsets, self.hyperparameters)
            state = (self.tables, self.visit_counts, self.gains)
            self.thread_pool.run_chunks(pid_td.apply_updates, run_count, *inputs, *state)
            self.steps += sample_count
        row_header = {"iteration": self.last_row.get("iteration", -1) + 1, "steps": self.steps, "seconds": None}
        with np.errstate(all="ignore"):
            metrics = self._compute_metrics()
        self.last_row = row_header | {
            name: float(value) if math.isfinite(value) else None for name, value in metrics.items()
        }
        return [self.last_row]

    def _compute_state_values(self, x: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(x, self.problem.mdp.first_pairs, axis=-1)

    def _compute_metrics(self) -> dict[str, float]:
        """Return means over the runs."""
        mdp, x = self.problem.mdp, self.tables[:, pid_td.X]
        values = self._compute_state_values(x)
        residual = mdp.compute_action_values(values, self.settings.discount) - x
        # The paper's measure: the L1 norm for V, and the Frobenius norm for Q.
        norm_order = 1 if self.settings.task == "evaluation" else 2
        exact_norm = np.linalg.norm(self.exact_table, norm_order) or 1
        errors = {
            "error": abs(values - self.exact_values).max(axis=1),
            "relative_error": np.linalg.norm(x - self.exact_table, norm_order, axis=1) / exact_norm,
        }
        metrics = {"backups": self.steps / x.shape[1], "residual": abs(residual).max(axis=1).mean()}
        for name, samples in errors.items():
            half_width = stats.compute_half_width(samples.std(ddof=1), len(x)) if len(x) > 1 else math.nan
            metrics |= {name: samples.mean(), f"{name}_ci95": half_width}
        return metrics | dict(zip(GAIN_NAMES, self.gains.mean(axis=0), strict=True))

    def compute_results(self, record: RunWriter) -> dict[str, Any]:
        results = {key: self.last_row[key] for key in _SUMMARY_COLUMNS}
        if self.diverged:
            message = f"Diverged after {self.steps:,} samples. Try smaller gains or step sizes."
            return {"status": RunStatus.DIVERGED, "message": message, **results}
        mdp, x = self.problem.mdp, self.tables[0, pid_td.X]
        problems.write_solution(record, self.problem, self._compute_state_values(x), mdp.select_best_pairs(x))
        message = f"After {self.steps:,} samples the mean error of {len(self.gains):,} runs is {results['error']:.4g}."
        return {"message": message, **results}

    def state_dict(self) -> dict[str, Any]:
        return {
            "mdp": self.problem.fingerprint,
            "rng": self.rng.bit_generator.state,
            "tables": self.tables,
            "visit_counts": self.visit_counts,
            "gains": self.gains,
            "steps": self.steps,
            "last_row": self.last_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.problem.check_unchanged(state["mdp"])
        self.rng.bit_generator.state = state["rng"]
        self.tables, self.visit_counts, self.gains = state["tables"], state["visit_counts"], state["gains"]
        self.steps, self.last_row = state["steps"], state["last_row"]

    def close(self) -> None:
        pass
