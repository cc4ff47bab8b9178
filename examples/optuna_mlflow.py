"""An Optuna study that prunes poor trials, and logs each trial to MLflow.

Afterwards: `mlflow server --backend-store-uri sqlite:///mlflow.db`, or `nnxfit ls --sort best`.
"""

import common
import optax
import optuna
from flax import nnx

import nnxfit

flags = common.parser(__doc__)
flags.add_argument("--trials", type=int, default=12)
flags.add_argument("--epochs", type=int, default=6)
flags.add_argument("--tracking-uri", default="sqlite:///mlflow.db")
args = flags.parse_args()
train, _ = common.load(args)
train, valid = nnxfit.data.split(train, 0.1, seed=0)  # the test set has no say in the search
tracker = nnxfit.loggers.MLflow("optuna", tracking_uri=args.tracking_uri)


def objective(trial):
    def report(run):
        trial.report(run.metrics["test/accuracy"], run.epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    rate, width = trial.suggest_float("lr", 1e-5, 1e-1, log=True), trial.suggest_categorical("width", [32, 128])
    run = nnxfit.fit(
        nnxfit.models.MLP((784, width, 10), rngs=nnx.Rngs(0)),
        train,
        valid,
        optax.adam(rate),
        num_epochs=args.epochs,
        log_name=f"trial{trial.number}",
        hparams=trial.params,
        callbacks=[nnxfit.Callback(report, every=1)],
        loggers=[tracker],
        progress=False,
    )
    return run.best.value


pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
study.optimize(objective, n_trials=args.trials)
print(nnxfit.list_runs())
print("best:", study.best_params, f"accuracy {study.best_value:.4f}")
