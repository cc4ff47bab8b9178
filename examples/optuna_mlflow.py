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
train, validation, test = common.load_with_validation(args)
tracker = nnxfit.loggers.MLflow("optuna", tracking_uri=args.tracking_uri)


def network(width):
    return nnxfit.models.MLP((784, width, 10), rngs=nnx.Rngs(0))


def objective(trial):
    def report(run):
        trial.report(run.metrics["test/accuracy"], run.epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    rate, width = trial.suggest_float("lr", 1e-5, 1e-1, log=True), trial.suggest_categorical("width", [32, 128])
    run = nnxfit.fit(
        network(width),
        train,
        validation,
        optax.adam(rate),
        num_epochs=args.epochs,
        log_name=f"trial{trial.number}",
        hparams=trial.params,
        callbacks=[nnxfit.Callback(report, every=1)],
        loggers=[tracker],
        progress=False,
    )
    trial.set_user_attr("checkpoint", str(run.best.path))
    return run.best.value


pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
study.optimize(objective, n_trials=args.trials)
print(nnxfit.list_runs())
print("best:", study.best_params, f"validation accuracy {study.best_value:.4f}")
model = nnxfit.load_ckpt(network(study.best_params["width"]), study.best_trial.user_attrs["checkpoint"])
print(f"test accuracy {nnxfit.evaluate(model, test)['accuracy']:.4f}")
