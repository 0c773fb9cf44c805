"""Let Optuna search for the learning rate and momentum that keep the old task highest."""

import argparse

import optuna

import stability_gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=200, help="updates per task")
    options = parser.parse_args()

    def objective(trial: optuna.Trial) -> float:
        result = stability_gap.run(
            f"optimizer.lr={trial.suggest_float('lr', 0.003, 0.3, log=True)}",
            f"optimizer.momentum={trial.suggest_float('momentum', 0, 0.95)}",
            "scenario.angles=[0,50]",
            f"scenario.steps_per_task={options.steps}",
            "eval.split=validation",  # The test set stays unseen until the final runs.
            "output_dir=outputs/optuna",
            progress=False,
        )
        if result.diverged:
            raise optuna.TrialPruned
        # A small gap alone would reward a network that learns nothing.
        return result.metrics["min-ACC"]

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=options.trials)
    print(f"Best: {study.best_params}, with min-ACC {study.best_value:.2f}")


if __name__ == "__main__":
    main()
