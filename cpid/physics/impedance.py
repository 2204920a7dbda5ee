"""MuJoCo's soft constraints.

A constraint violated by `error` has the reference acceleration  −damping · velocity − stiffness · impedance · error.
Its residual is its acceleration minus that reference, and its force is −weight · residual.
"""

from cpid.physics.lanes import minimum, where
from cpid.physics.model import SolverParams
from cpid.physics.structs import Real


def compute_impedance(solver_params: SolverParams, error: Real) -> Real:
    """Return the impedance at `error`: a two-parabola sigmoid from `min_impedance` to `max_impedance`."""
    progress = minimum(abs(error) * solver_params.inverse_width, 1.0)
    remainder = 1 - progress
    fraction = where(
        progress <= solver_params.midpoint,
        solver_params.lower_coefficient * progress * progress,
        1 - solver_params.upper_coefficient * remainder * remainder,
    )
    return solver_params.min_impedance + fraction * (solver_params.max_impedance - solver_params.min_impedance)


def compute_weight(mass: Real, impedance: Real) -> Real:
    """Return the weight of a constraint in the solver's cost, which is MuJoCo's `efc_D`."""
    return mass * impedance / (1 - impedance)


def evaluate_soft_constraint(solver_params: SolverParams, error: Real) -> tuple[Real, Real]:
    """Return a constraint's weight, and the term of its residual that is due to `error`."""
    impedance = compute_impedance(solver_params, error)
    return compute_weight(solver_params.mass, impedance), solver_params.stiffness * impedance * error
