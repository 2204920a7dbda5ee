"""Many short PID-VI runs in one job: a dense grid of gains, or one setting on many Garnets."""

import itertools
import math
from typing import Any

import numpy as np

from cpid.core.run_writer import ROOTS_FILE, RunWriter
from cpid.tabular import problems
from cpid.tabular.planning import analysis, termination
from cpid.tabular.planning.gain_rules import GAIN_NAMES, GainRule
from cpid.tabular.planning.solver_factory import SolverFactory
from cpid.tabular.settings.planning import ValueIterationConfig

_GRID_POINTS_PER_CALL = 100
_ROWS_PER_INSTANCE = 100


class StudyTrainer:
    """Runs one case for each point of `algo.grid`, or for each of `algo.instances`."""

    def __init__(self, settings: ValueIterationConfig, threads: int) -> None:
        self.settings, self.threads, self.finished_cases = settings, threads, 0
        self.problem = problems.load_problem(settings)
        initial_gains = dict(zip(GAIN_NAMES, settings.initial_gains, strict=True))
        self.factory = SolverFactory(self.problem.mdp, settings.discount)
        grid = {name: np.linspace(*axis).round(12).tolist() for name, axis in settings.grid.items()}
        self.grid_points = list(itertools.product(*(grid.get(name, [initial_gains[name]]) for name in GAIN_NAMES)))
        # The paper's gain sweeps show each quarter of the run.
        iterations = np.linspace(0, settings.max_iterations, 5 if grid else _ROWS_PER_INSTANCE + 1)
        self.logged_iterations = np.unique(iterations.round().astype(int))[1 if grid else 0 :]
        self.eigenvalues = (
            analysis.compute_eigenvalues(self.problem.mdp) if grid and settings.has_linear_dynamics else None
        )
        constants = settings.get_controller_constants()
        self.integrator_constants = {name: constants[name] for name in ("alpha", "beta") if name in constants}

    @property
    def done(self) -> bool:
        return self.finished_cases >= self.settings.get_budget().total

    def run_iteration(self) -> list[dict[str, Any]]:
        rows = []
        for _ in range(_GRID_POINTS_PER_CALL if self.settings.grid else 1):
            if not self.done:
                rows += self._run_case(self.finished_cases)
                self.finished_cases += 1
        return rows

    def _run_case(self, case: int) -> list[dict[str, Any]]:
        settings, factory, gains = self.settings, self.factory, self.grid_points[case % len(self.grid_points)]
        if not settings.grid:
            env = settings.env.model_copy(update={"seed": settings.env.model_dump()["seed"] + case})
            problem = problems.load_problem(settings.model_copy(update={"env": env}))
            factory = SolverFactory(problem.mdp, settings.discount)
        initial_gains = None if settings.gain_rule is GainRule.AUTO else gains
        constants = settings.get_controller_constants()
        solver = factory.make_pid_vi(
            initial_gains, constants, termination.NO_TOLERANCE, with_error=True, threads=self.threads
        )
        log = termination.run_solver(solver, settings.max_iterations)
        case_metrics: dict[str, Any] = {"diverged": int(solver.status == termination.DIVERGED)}
        if settings.grid:
            case_metrics["observed_rate"] = analysis.estimate_convergence_rate(
                log[:, termination.COLUMNS.index("residual")]
            )
        if self.eigenvalues is not None:
            case_metrics["predicted_rate"] = analysis.compute_spectral_radius(
                self.eigenvalues, settings.discount, gains, **self.integrator_constants
            )

        rows, scale = [], abs(factory.exact_values).max() or 1.0
        for iteration in self.logged_iterations.tolist():
            # A diverged case repeats its last row.
            metrics = dict(zip(termination.COLUMNS, log[min(iteration, solver.iteration)].tolist(), strict=True))
            backups = int(metrics.pop("backups"))
            row_header = {"case": case + 1, "iteration": iteration, "backups": backups, "seconds": None}
            rows.append({**row_header, **metrics, "relative_error": metrics["error"] / scale, **case_metrics})
        return rows

    def compute_results(self, record: RunWriter) -> dict[str, Any]:
        if self.eigenvalues is not None and len(self.settings.grid) == 1:
            record.write_table(ROOTS_FILE, [*GAIN_NAMES, "real", "imaginary"], self._list_roots(self.eigenvalues))
        rows = record.read_metrics().query("iteration == iteration.max()")
        diverged_count = int(rows["diverged"].sum())
        message = f"Ran {len(rows):,} cases, of which {diverged_count:,} diverged."
        if self.settings.grid:
            best_row = rows.loc[rows["error"].idxmin()]
            error = float(best_row["error"])
            best_gains = ", ".join(f"{name}={best_row[name]:g}" for name in GAIN_NAMES)
            message += f" The lowest error, {error:.3g}, is at {best_gains}."
        else:
            error = float(rows["error"].median())
            message += f" The median error is {error:.3g}."
        return {
            "message": message,
            "cases": len(rows),
            "diverged_cases": diverged_count,
            "error": error if math.isfinite(error) else None,
        }

    def _list_roots(self, eigenvalues: np.ndarray) -> list[list[float]]:
        rows = []
        for gains in self.grid_points:
            roots = analysis.compute_roots(eigenvalues, self.settings.discount, gains, **self.integrator_constants)
            rows += [[*gains, root.real, root.imag] for root in roots.ravel().tolist() if abs(root) > 1e-12]
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {"mdp": self.problem.fingerprint, "finished_cases": self.finished_cases}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.problem.check_unchanged(state["mdp"])
        self.finished_cases = state["finished_cases"]

    def close(self) -> None:
        pass
