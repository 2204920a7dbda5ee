"""Migrates the configs and checkpoints of stored runs on finite MDPs.

Plotting imports this module, so it imports nothing heavy. A checkpoint's arrays may be placeholders here.
"""

from typing import Any

from cpid.control.migrations import migrate_constraint

_FORMAT_3_SOLVER_KEYS = {
    "outcome": "status",
    "greedy": "greedy_pairs",
    "latest": "last_row",
    "by_state": "state_vectors",
    "expected": "expectations",
    "plant": "pid_vi",
    "account": "safeguard",
    "rest": "pending_vi_steps",
    "credit": "backup_budget",
    "envelope": "residual_envelope",
    "plain_rate": "vi_rate",
    "shortest": "min_residual_norm",
    "last_backed_up": "last_exact_residual",
    "idle_rounds": "stalled_rounds",
    "memory": "history",
    "owed": "pending_plain_windows",
    "penalty": "backoff_windows",
    "last_certified": "input",
    "backed_up": "output",
    "leads": "action_gaps",
    "rounding": "rounding_error",
}


def migrate_format_1_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` in format 2: with the run's kind, and the format 1 value of each default that changed."""
    algo = config["algo"]
    if algo["name"] == "pid_vi" and config["gains"] == "auto":
        without_gains = {key: value for key, value in config.items() if key not in ("gains", "kp", "ki", "kd")}
        renamed_algo = {"name": "policy_iteration", "policy": algo["policy"], "log_error": algo["log_error"]}
        return without_gains | {"algo": renamed_algo, "kind": "planning"}
    if algo.get("grid") or algo.get("instances"):
        kind = "study"
    elif algo["name"] in ("vi", "pid_vi"):
        kind = "planning"
    else:
        kind = "constrained" if algo["name"] in ("lagrangian", "pid_lagrangian") else "sampled"
    return config | {"kind": kind, "algo": algo | ({"units": "all_policies"} if kind == "constrained" else {})}


def migrate_format_2_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` in format 3, with the array layout that the run used. It defaulted to states first."""
    env = config["env"]
    if env["name"] != "MdpFile":
        return config
    is_npz = env["path"].lower().endswith(".npz")
    return config | {"env": env | {"actions_first": env.get("actions_first", False) if is_npz else None}}


def migrate_format_1_state(state: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return the trainer `state` in format 2, unless it is already. `config` is the run's migrated config."""
    if config["kind"] == "constrained":
        return state | {"multiplier": migrate_constraint(state["multiplier"])}
    if config["kind"] != "planning":
        return state
    solver = state["solver"]
    if "progress" in solver and "idle_rounds" not in solver:
        estimates = [dict(zip(("current", "backups"), pair, strict=True)) for pair in solver["estimates"]]
        pid = solver["pid"] and {"gains": [1.0, 0.0, 0.0, 0.0]} | solver["pid"]
        solver = solver | {"idle_rounds": 0, "estimates": estimates, "pid": pid}
    elif "iteration" in solver and "backups" not in solver:
        solver = solver | {"backups": solver["iteration"] * (4 if config["algo"].get("eta") else 1)}
    return state | {"solver": solver}


def migrate_format_2_state(state: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return the trainer `state` in format 3. `config` is the run's migrated config."""
    # Extending a format 1 run rewrote its checkpoint as format 2 with the state unchanged, until the next iteration.
    state = migrate_format_1_state(state, config)
    if config["kind"] == "sampled":
        learner = dict(state["own"])
        return {"mdp": state["mdp"], "rng": state["rng"], "visit_counts": learner.pop("visits"), **learner}
    if config["kind"] != "planning":
        return state
    solver = _rename_solver_keys(state["solver"])
    if "progress" in solver:  # Discounted policy iteration.
        solver["iteration"], solver["is_slow_mixing"], solver["slow_rounds"] = solver.pop("progress")
        solver["estimates"] = [_migrate_estimate(_rename_solver_keys(estimate)) for estimate in solver["estimates"]]
    return state | {"solver": solver}


def _rename_solver_keys(state: dict[str, Any]) -> dict[str, Any]:
    return {
        _FORMAT_3_SOLVER_KEYS.get(key, key): _rename_solver_keys(value) if isinstance(value, dict) else value
        for key, value in state.items()
    }


def _migrate_estimate(estimate: dict[str, Any]) -> dict[str, Any]:
    # Format 1 stores no backup, nor does format 2 for an estimate that has not had one.
    iterate, backups = estimate.pop("current"), estimate.pop("backups")
    return {"iterate": iterate, "backups": backups, "last_backup": estimate if "span" in estimate else None}
