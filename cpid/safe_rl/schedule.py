"""Everything that depends on how far a run has come."""

import math
from typing import NamedTuple

from cpid.safe_rl.config import ConstrainedConfig, DeepRlConfig

_RELAXATION_FRACTION = 0.1
# The relaxed policy must stay near the anchor, so that the policies between them are good too.
_RELAXATION_LEARNING_RATE_SCALE = 0.2
_MAX_BATCH_GROWTH = 16
_MIN_ITERATIONS = 100
"""Batches grow only as far as leaves the run this many iterations."""


class Phase(NamedTuple):
    """The schedule at one step count."""

    progress_remaining: float
    """The fraction of `total_steps` still to come."""
    policy_learning_rate_scale: float
    """It also scales a second-order rule's trust region."""
    critic_learning_rate_scale: float
    action_count: int
    """Actions per env in the next rollout."""
    action_repeat: int
    updates_normalizer: bool
    is_warm_up: bool
    """The cost is measured, and not acted on."""
    batch_growth: float = 1.0
    """Multiplies the sizes of the batch and of the policy's minibatches."""
    is_relaxing: bool = False
    """Calibration's last phase, in which the cost rises to the limit."""


class TrainingSchedule:
    """The phases of a run of `total_steps` on `num_envs` envs."""

    def __init__(self, config: DeepRlConfig, total_steps: int, num_envs: int) -> None:
        self.config, self.total_steps, self.num_envs = config, total_steps, num_envs
        constrained = config if isinstance(config, ConstrainedConfig) else None
        self.warm_up_fraction = constrained.free_share if constrained else 0.0
        self.is_calibrating = bool(constrained and constrained.calibrate)
        self.min_cost_events = constrained.min_cost_events if constrained else 0.0
        affordable_growth = total_steps / _MIN_ITERATIONS / config.batch_size if self.min_cost_events else 1
        self.max_batch_growth = max(min(affordable_growth, _MAX_BATCH_GROWTH), 1)
        relaxation_steps = int(_RELAXATION_FRACTION * total_steps) * self.is_calibrating
        # A fraction of a batch would add an iteration that is noisier than the others.
        self.main_steps = total_steps - relaxation_steps * (relaxation_steps >= config.batch_size)
        """Those before the relaxation."""

    def get_phase(self, step_count: int, has_left_warm_up: bool = False, steps_per_event: float = 0.0) -> Phase:
        """Return the phase after `step_count` steps, with a cost event expected every `steps_per_event` steps.

        `has_left_warm_up` keeps an extended run from re-entering the warm-up.
        """
        config, main_steps = self.config, self.main_steps
        is_relaxing = step_count >= main_steps
        start, end = (main_steps, self.total_steps) if is_relaxing else (0, main_steps)
        remaining = 1 - (step_count - start) / (end - start)
        if main_steps < self.total_steps:
            at_anchor = _RELAXATION_LEARNING_RATE_SCALE
            remaining = at_anchor * remaining if is_relaxing else at_anchor + (1 - at_anchor) * remaining
        growth = min(max(self.min_cost_events * steps_per_event / config.batch_size, 1), self.max_batch_growth)
        # The remaining steps are split evenly, so that the last batch is no noisier than the others.
        steps_per_env = math.ceil((end - step_count) / self.num_envs)
        iteration_count = math.ceil(steps_per_env / math.ceil(growth * config.batch_size / self.num_envs))
        # action_repeat is 1 in the final phase, because the saved policy acts on every env step.
        action_repeat = config.action_repeat if step_count < (1 - config.unheld_share) * main_steps else 1
        return Phase(
            progress_remaining=1 - step_count / self.total_steps,
            policy_learning_rate_scale=remaining**config.decay_power,
            critic_learning_rate_scale=remaining,
            action_count=math.ceil(math.ceil(steps_per_env / iteration_count) / action_repeat),
            action_repeat=action_repeat,
            updates_normalizer=step_count < config.normaliser_share * main_steps,
            is_warm_up=not has_left_warm_up and step_count < self.warm_up_fraction * main_steps,
            batch_growth=growth,
            is_relaxing=is_relaxing,
        )
