"""Migrates the config and the state of a stored deep RL run. Plots call this too, so it imports no torch."""

import math
from typing import Any

import numpy as np

from cpid.control.migrations import migrate_constraint

_ROLLOUT_KEYS = {
    "observations": "inputs",
    "log_probabilities": "log_probs",
    "signals": "rewards_and_costs",
    "ages": "episode_steps",
    "finished": "done",
    "ended": "episode_boundary",
    "final_observations": "final_inputs",
    "idle": "is_autoreset_step",
    "hold": "action_repeat",
    "steps_cut": "skipped_steps",
}


def migrate_format_1_config(config: dict[str, Any]) -> dict[str, Any]:
    # A config that lacks these was trained with these values, whatever the defaults are today.
    unsaved: dict[str, Any] = {"decay_power": 1.0, "normaliser_share": 1.0}
    if "balance" in config["algo"]:
        unsaved["scale_gains"] = config["env"]["name"] == "Gym"
    return config | {"kind": "deep", "algo": unsaved | config["algo"]}


def migrate_format_1_state(state: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Its cost estimator held episode steps that had never been visited, so it starts empty."""
    names = list(config["cost_limit"]) if isinstance(config["cost_limit"], dict) else [""]
    policy = {key if key == "log_std" else f"net.{key}": array for key, array in state["learner"]["policy"].items()}
    return state | {
        "cost_names": names,
        "limits": [[multiplier["limit"], 0.0] for multiplier in state["multipliers"]],
        "spaces": [None, None],
        "graph": None,
        "update": {"dict": []},
        "life_table": {"rows": np.zeros((0, 6 + 2 * len(names))), "lengths": np.zeros(0), "started": False, "hold": 1},
        "collector": state["collector"] | {"largest_step_costs": np.zeros(len(names))},
        "learner": state["learner"] | {"policy": policy},
        "generators": None,
    }


def migrate_format_2_config(config: dict[str, Any]) -> dict[str, Any]:
    """`head_start` had an effect only under the PID rule with K_I, and where `predict` exists, only with it and K_P."""
    algo = config["algo"]
    was_in_effect = config.get("ki") and ("predict" not in algo or (algo["predict"] and config.get("kp")))
    return config if was_in_effect or "head_start" not in algo else config | {"algo": algo | {"head_start": 0.0}}


def migrate_format_2_state(state: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return a snapshot's or a checkpoint's state under the keys of format 3."""
    learner, collector = state["learner"], state["collector"]
    limits = [{"value": value, "max_step_cost": cost, "recent_estimates": []} for value, cost in state["limits"]]
    snapshot = {
        "steps": state["steps"],
        "limits": list(map(list, zip(state["cost_names"], limits, strict=True))),
        "episodes_per_env": 0,
        "spaces": state["spaces"],
        "graph": state["graph"],
        "normalizer": {"columns": (), "power": 1} | collector["normaliser"],
        "action_scaling": None,
        "policy": learner["policy"],
        "critics": learner["all_critics"],
    }
    if "life_table" not in state:
        return snapshot
    estimator = state["life_table"]
    action_repeat, lengths = estimator.get("hold", 1), estimator["lengths"]
    # The count was not stored. A checkpoint that is read without its arrays has no lengths either.
    has_lengths = isinstance(lengths, np.ndarray) and len(lengths)
    episode_count = round(state["steps"] / (lengths.mean() * action_repeat)) if has_lengths else 0
    return snapshot | {
        "episodes_per_env": math.ceil(episode_count / config["num_envs"]),
        "iteration": state["iteration"],
        "next_rollout": state["next_batch"] and _migrate_rollout(state["next_batch"]),
        "recent_estimates": [],
        # Extending a format 1 run rewrote its checkpoint as format 2, with these states unchanged.
        "constraints": list(map(migrate_constraint, state["multipliers"])),
        "cost_estimator": {
            "rows": estimator["rows"],
            "lengths": lengths,
            "has_estimate": estimator["started"],
            "action_repeat": action_repeat,
        },
        "collector": {
            "env": collector["worlds"],
            "divergence_count": collector["blow_ups"],
            "rng": collector["rng"],
            "max_step_costs": collector["largest_step_costs"],
            "episode_count": episode_count,
            "observations": collector["observations"],
            "episode_steps": collector["ages"],
            "forced_reset_steps": collector["cut_at"],
        },
        "algorithm": {
            "policy_optimizer": learner["policy_optimiser"],
            "critic_optimizer": learner["critic_optimiser"],
            "update_rule": state["update"],
            "gradient_norms": learner["gradient_norms"],
            "rng": learner["rng"],
        },
        "global_rng": state["generators"],
    }


def migrate_format_3_state(state: dict[str, Any]) -> dict[str, Any]:
    """Its verdict is about sampled actions, so that is the policy that it delivers."""
    selection: dict[str, Any] = {"action_mode": "stochastic", "test_episodes": None, "replaced_by_selection": {}}
    return state | selection | {"episode_length": None, "calibration_path": None}


def migrate_format_3_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Of any kind of run. Only the results of a deep RL run have `blow_ups`."""
    return summary | {"action_mode": "stochastic"} if "blow_ups" in summary else summary


def migrate_format_4_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the values that it was trained with, where today's defaults differ."""
    algo, unsaved = config["algo"], dict[str, Any]()
    if algo["name"] != "ppo":
        unsaved |= {"calibrate": False, "min_cost_events": 0.0}
    if "minibatch_size" in algo:
        unsaved["max_kl"] = None
    if "max_lambda" in algo:
        unsaved["max_integral_error"] = None
    # Without calibration the margin had no effect, so it must not set the run apart from a new one.
    unused = {"calibration_margin": None} if "calibration_margin" in algo and not algo["calibrate"] else {}
    return config | {"cost_measure": "mean", "risk_level": None, "algo": algo | unsaved | algo | unused}


def migrate_format_4_state(state: dict[str, Any]) -> dict[str, Any]:
    """The costs of whole episodes were not tracked. Its training does not depend on them."""
    # A snapshot has no training state, and a checkpoint that is read without its arrays cannot be resumed.
    if "collector" not in state or not isinstance((collector := state["collector"])["episode_steps"], np.ndarray):
        return state
    count, rollout = len(state["limits"]), state["next_rollout"]
    return state | {
        "collector": collector | {"accumulated_costs": np.zeros((len(collector["episode_steps"]), count))},
        "next_rollout": rollout and rollout | {"accumulated_costs": rollout["rewards_and_costs"][..., 1:]},
        "episode_costs": np.zeros((0, count)),
        "event_moments": np.zeros((2, count)),
        "steps_per_event": 0.0,
    }


def migrate_format_5_state(state: dict[str, Any]) -> dict[str, Any]:
    """Its networks were feed-forward and had no action masks. Its update reads no raw observations."""
    state = state | {"mask_size": 0, "state_size": 0}
    if "collector" not in state or not isinstance(steps := state["collector"]["episode_steps"], np.ndarray):
        return state
    if rollout := state["next_rollout"]:
        rollout = rollout | {
            "final_observations": rollout["final_inputs"],
            "initial_states": np.zeros((len(steps), 0), np.float32),
            "info_values": np.zeros((*rollout["done"].shape, 0)),
        }
    return state | {
        "collector": state["collector"] | {"states": None},
        "algorithm": state["algorithm"] | {"critic_states": None},
        "next_rollout": rollout,
        "info_estimator": None,
    }


def _migrate_rollout(batch: dict[str, Any]) -> dict[str, Any]:
    """The raw observations were not stored. The on-policy update, which alone has a pending rollout, reads none."""
    defaults = {
        "observations": batch["observations"],
        "is_autoreset_step": None,
        "action_repeat": 1,
        "skipped_steps": 0,
    }
    return defaults | {_ROLLOUT_KEYS.get(key, key): value for key, value in batch.items()}
