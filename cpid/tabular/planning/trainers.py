"""The trainer of `policy_iteration`, `vi` and `pid_vi`."""

import math
from typing import Any

from cpid.core.run_writer import RunWriter
from cpid.core.status import RunStatus
from cpid.tabular import problems
from cpid.tabular.planning import analysis, termination
from cpid.tabular.planning.gain_rules import GainRule
from cpid.tabular.planning.pid_vi import DIVERGENCE_FACTOR
from cpid.tabular.planning.solver_factory import SolverFactory
from cpid.tabular.planning.study import StudyTrainer
from cpid.tabular.settings.planning import PlanningConfig, ValueIterationConfig


def make_trainer(settings: PlanningConfig, threads: int) -> PlanningTrainer | StudyTrainer:
    """Return the trainer for `settings`, with up to `threads` threads."""
    if isinstance(settings, ValueIterationConfig) and settings.is_study:
        return StudyTrainer(settings, threads)
    return PlanningTrainer(settings, threads)


def validate_problem(settings: PlanningConfig) -> None:
    """Raise a UserError if the problem is invalid. With discount 1, that requires solving it."""
    if settings.discount == 1:
        PlanningTrainer(settings, threads=1).factory.reference_solver  # noqa: B018
    else:
        problems.load_problem(settings)


class PlanningTrainer:
    """Runs one solver. Row k of the metrics is the state after k iterations, from row 0."""

    def __init__(self, settings: PlanningConfig, threads: int) -> None:
        self.settings, self.problem = settings, problems.load_problem(settings)
        self.factory, self.last_row = SolverFactory(self.problem.mdp, settings.discount), dict[str, Any]()
        solver_options = (
            termination.make_tolerance(settings.tolerance),
            settings.should_log_error(self.problem.mdp.state_count),
            threads,
        )
        if isinstance(settings, ValueIterationConfig):
            gains = None if settings.gain_rule is GainRule.AUTO else settings.initial_gains
            self.solver: termination.Solver = self.factory.make_pid_vi(
                gains, settings.get_controller_constants(), *solver_options
            )
        else:
            self.solver = self.factory.make_policy_iteration(*solver_options)

    @property
    def done(self) -> bool:
        has_terminated = (
            self.solver.status != termination.RUNNING or self.solver.iteration >= self.settings.max_iterations
        )
        return bool(self.last_row) and has_terminated

    def run_iteration(self) -> list[dict[str, Any]]:
        solver = self.solver
        log = (
            solver.run_iterations(self.settings.max_iterations - solver.iteration)
            if self.last_row
            else solver.last_row[None]
        )
        rows = [
            _make_row(iteration, *row) for iteration, row in enumerate(log.tolist(), solver.iteration + 1 - len(log))
        ]
        self.last_row = rows[-1]
        return rows

    def compute_results(self, record: RunWriter) -> dict[str, Any]:
        row, status, tolerance = self.last_row, self.solver.status, self.settings.tolerance
        progress = f"{row['iteration']:,} iterations ({math.ceil(row['backups']):,} backups)"
        results = {key: row[key] for key in ("backups", "residual", "error", "error_bound")}
        results |= {"iterations": row["iteration"], "converged": status == termination.CONVERGED}
        if status == termination.DIVERGED:
            results["status"] = RunStatus.DIVERGED
            message = (
                f"Diverged after {progress}: the residual grew by a factor of {DIVERGENCE_FACTOR:g}. "
                "Try smaller gains, or gains=auto."
            )
        else:
            problems.write_solution(
                record, self.problem, self.solver.values, self.factory.get_greedy_pairs(self.solver)
            )
            if status == termination.CONVERGED:
                message = f"Converged after {progress}"
            elif status == termination.AT_PRECISION_LIMIT:
                message = f"NOT converged after {progress}, as the tolerance is below the precision of float64"
            else:
                message = (
                    f"Ran all {progress}" if tolerance == 0 else f"NOT converged within max_iterations, {progress}"
                )
            message += "." if row["error_bound"] is None else f"; the error is at most {row['error_bound']:.3g}."
        rates, rate_message = self._compute_rates(record)
        return {"message": message + rate_message, **results, **rates}

    def _compute_rates(self, record: RunWriter) -> tuple[dict[str, Any], str]:
        settings = self.settings
        if not (isinstance(settings, ValueIterationConfig) and settings.has_linear_dynamics):
            return {}, ""
        if (eigenvalues := analysis.compute_eigenvalues(self.problem.mdp)) is None:
            return {}, ""
        predicted = analysis.compute_spectral_radius(
            eigenvalues, settings.discount, settings.initial_gains, **settings.get_controller_constants()
        )
        observed = analysis.estimate_convergence_rate(record.read_metrics()["residual"].to_numpy(float))
        rate_message = f"\nThe error dynamics have spectral radius {predicted:.5g}"
        rate_message += ", above 1, so these gains are unstable on this MDP" if predicted > 1 else ""
        rate_message += f"; the observed rate is {observed:.5g}." if observed else "."
        return {"predicted_rate": predicted, "observed_rate": observed}, rate_message

    def state_dict(self) -> dict[str, Any]:
        return {"mdp": self.problem.fingerprint, "last_row": self.last_row, "solver": self.solver.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.problem.check_unchanged(state["mdp"])
        self.last_row = state["last_row"]
        self.solver.load_state_dict(state["solver"])

    def close(self) -> None:
        pass


def _make_row(iteration: int, backups: float, *metrics: float) -> dict[str, Any]:
    row = {"iteration": iteration, "backups": int(backups) if backups.is_integer() else round(backups, 3)}
    named_metrics = zip(termination.COLUMNS[1:], metrics, strict=True)
    return row | {"seconds": None} | {name: value if math.isfinite(value) else None for name, value in named_metrics}
