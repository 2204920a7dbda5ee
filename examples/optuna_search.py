"""Search the gains and the learning rate for the best feasible return: python examples/optuna_search.py"""

import optuna

import cpid


def compute_score(results):
    return results["return"] - 5 * max(results["cost"] - results["cost_limit"], 0)


def run_search(env="SafetyPointGoal1", trial_count=20, total_steps=2e6, overrides=(), first_trials=()):
    def objective(trial):
        def report_row(row):
            if row["cost"] is not None:  # There is no estimate until the first episodes end.
                trial.report(compute_score(row), row["iteration"])
                if trial.should_prune():
                    raise optuna.TrialPruned

        gains = {
            "kp": trial.suggest_float("kp", 1e-3, 1, log=True),
            "ki": trial.suggest_float("ki", 1e-4, 0.1, log=True),
        }
        learning_rate_override = f"algo.learning_rate={trial.suggest_float('learning_rate', 1e-4, 1e-2, log=True)}"
        result = cpid.train(
            env, total_steps=total_steps, callback=report_row, overrides=[learning_rate_override, *overrides], **gains
        )
        return compute_score(result.summary)

    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=20)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    for parameters in first_trials:
        study.enqueue_trial(parameters)
    # A trial whose networks diverge raises RunFailure. It counts as failed, and the search continues.
    study.optimize(objective, n_trials=trial_count, catch=cpid.RunFailure)
    return study


if __name__ == "__main__":
    print(run_search().best_params)
