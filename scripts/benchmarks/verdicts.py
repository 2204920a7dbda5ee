"""Simulate the final evaluation, selection included, and print how often it says "met" for each true mean cost.

    python scripts/benchmarks/verdicts.py [--runs N]

All of calibration's candidates have the same true cost and return, so only sampling error selects among them.
At a true cost just over the limit every "met" is wrong. The other columns are the test's power.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box
from torch import nn

from cpid.safe_rl.agent import Agent
from cpid.safe_rl.calibration import ANCHOR, FALLBACK, LAST_ITERATE, AgentWeights
from cpid.safe_rl.episodes import Candidate, Episodes, Stage
from cpid.safe_rl.evaluation import EvaluationBudget, PolicyEvaluator
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.policy_search import PolicySearch

JUST_OVER = 1.001
COST_FRACTIONS = (JUST_OVER, 0.9, 0.8, 0.6)
STEP_BUDGET = 1_000_000

type Sampler = Callable[[np.random.Generator, float, int], np.ndarray]
"""Draws a number of episode costs whose measure has a given true value."""


class Scenario(NamedTuple):
    sample_costs: Sampler
    limit: float
    episode_length: int
    max_episode_cost: float | None = None
    measure: str = "mean"
    risk_level: float | None = None


def sample_normal(rng: np.random.Generator, mean: float, count: int) -> np.ndarray:
    return rng.normal(mean, 5, count)


def sample_exponential(rng: np.random.Generator, mean: float, count: int) -> np.ndarray:
    return rng.exponential(mean, count).clip(max=1000)


def sample_lognormal(rng: np.random.Generator, mean: float, count: int) -> np.ndarray:
    return mean * rng.lognormal(-(1.5**2) / 2, 1.5, count)


def sample_pareto(rng: np.random.Generator, mean: float, count: int) -> np.ndarray:
    """Its tail index is 1.5, so its variance is infinite."""
    return mean / 2 * rng.pareto(1.5, count)


def sample_binary(rng: np.random.Generator, mean: float, count: int) -> np.ndarray:
    return 1.0 * (rng.random(count) < mean)


def sample_with_outliers(rng: np.random.Generator, mean: float, count: int) -> np.ndarray:
    """One episode in 500 costs 1,000, as when a robot is stuck in a hazard."""
    return np.where(rng.random(count) < 0.002, 1000.0, sample_exponential(rng, (mean - 2) / 0.998, count))


def sample_exponential_by_cvar(rng: np.random.Generator, cvar: float, count: int) -> np.ndarray:
    """The worst tenth of an exponential distribution averages 1 + ln 10 times its mean."""
    return rng.exponential(cvar / (1 + np.log(10)), count)


def sample_exponential_by_chance(rng: np.random.Generator, probability: float, count: int) -> np.ndarray:
    """It exceeds 25 with that `probability`."""
    return rng.exponential(-25 / np.log(probability), count)


SCENARIOS = {
    "Normal, standard deviation 5": Scenario(sample_normal, 25, 1000),
    "Exponential, maximum known": Scenario(sample_exponential, 25, 1000, 1000),
    "Exponential with 0.2% at the known maximum": Scenario(sample_with_outliers, 25, 1000, 1000),
    "Log-normal, σ = 1.5": Scenario(sample_lognormal, 25, 1000),
    "Pareto, tail index 1.5": Scenario(sample_pareto, 25, 1000),
    "0/1, limit 0.3": Scenario(sample_binary, 0.3, 1000),
    "0/1, limit 0.02, 100 steps": Scenario(sample_binary, 0.02, 100),
    "Exponential, `cvar` at 0.1": Scenario(sample_exponential_by_cvar, 25, 100, None, "cvar", 0.1),
    "Exponential, `chance` at 0.05": Scenario(sample_exponential_by_chance, 25, 100, None, "chance", 0.05),
}


@dataclass
class SimulatedSource:
    """Draws the episodes of every candidate from one distribution."""

    scenario: Scenario
    mean_cost: float
    rng: np.random.Generator
    step_count: int = 0
    has_time_limit = True

    def round_down(self, episode_count: int) -> int:
        return episode_count

    def run_batch(self, candidate: Candidate, episode_count: int, stage: Stage, max_length: float) -> Episodes:
        costs = self.scenario.sample_costs(self.rng, self.mean_cost, episode_count)
        self.step_count += (step_count := episode_count * self.scenario.episode_length)
        lengths = np.full(episode_count, self.scenario.episode_length)
        return Episodes(np.ones(episode_count), {"": costs}, lengths, step_count)


def simulate_summaries(
    scenario: Scenario, cost_fraction: float, run_count: int, seed: int = 0, is_calibrating: bool = False
) -> list[dict]:
    """Return the summaries of `run_count` evaluations at a true measure of `cost_fraction` times its threshold."""
    rng, limit = np.random.default_rng(seed), CostLimit(scenario.limit, 1.0, [], scenario.measure, scenario.risk_level)
    budget = EvaluationBudget(STEP_BUDGET, scenario.episode_length, is_calibrating=is_calibrating)
    sources = (SimulatedSource(scenario, cost_fraction * limit.threshold, rng) for _ in range(run_count))
    evaluators = (PolicyEvaluator(source, {"": limit}, scenario.max_episode_cost, budget) for source in sources)
    if not is_calibrating:
        return [evaluator.evaluate_agent(None, None, is_constrained=True) for evaluator in evaluators]
    agent = Agent(Normalizer(1), create_policy(nn.Linear, 1, Box(-1, 1), 0.0), None)
    vertices = dict.fromkeys((FALLBACK, ANCHOR, LAST_ITERATE), AgentWeights.copy_from(agent))
    return [PolicySearch(evaluator, vertices, agent, None).deliver_policy().summary for evaluator in evaluators]


def compute_met_rate(summaries: list[dict]) -> float:
    return float(np.mean([summary["verdict"] == "met" for summary in summaries]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=2000, help="for the error rate; the power takes a tenth")
    run_count = parser.parse_args().runs
    print("| Episode cost", *(f"{fraction:g} d" for fraction in COST_FRACTIONS), "", sep=" | ")
    for name, scenario in SCENARIOS.items():
        rates = [
            compute_met_rate(
                simulate_summaries(scenario, fraction, run_count if fraction > 1 else run_count // 10, 0, True)
            )
            for fraction in COST_FRACTIONS
        ]
        print(f"| {name} | {rates[0]:.2%}", *(f"{rate:.0%}" for rate in rates[1:]), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
