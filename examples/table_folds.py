"""Fits a table with categories and missing values in five folds, beside scikit-learn's logistic regression.

The table is the Wisconsin breast cancer data (Wolberg, Street and Mangasarian) that scikit-learn ships. To make it like
tables in the wild, this script turns two columns into categories and removes a tenth of the other values.
"""

import argparse

import numpy as np
import optax
import pandas as pd
from flax import nnx
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from nnxfit import Best, load_ckpt, predict, sweep
from nnxfit.data import split
from nnxfit.models import MLP

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
flags.add_argument("--epochs", type=int, default=20)
args = flags.parse_args()

inputs, target = load_breast_cancer(return_X_y=True, as_frame=True)
table = inputs.mask(np.random.default_rng(0).random(inputs.shape) < 0.1).assign(target=target)
for name in ("mean radius", "mean texture"):
    table[name] = pd.qcut(inputs[name], 3, labels=["low", "middle", "high"])
rest, test = split(table, 0.25, seed=0, stratify=True)
folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(rest, rest["target"]))


def encoder(train):
    """It is fitted on the training part alone, so that nothing of the other parts leaks into it."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="float")
    categories = OneHotEncoder(sparse_output=False), make_column_selector(dtype_include="category")
    fitted = make_column_transformer(numbers, categories).set_output(transform="pandas").fit(train)
    return lambda part: fitted.transform(part).assign(target=part["target"])


def build(hparams):
    """The seed picks the fold, so the sweep's mean over seeds is the mean over folds."""
    train, validation = (rest.iloc[rows] for rows in folds[hparams["seed"]])
    encode = encoder(train)
    model = MLP((encode(train).shape[1] - 1, 32, 2), rngs=nnx.Rngs(hparams["seed"]))
    return {
        "model": model,
        "optimizer": optax.adamw(hparams["lr"]),
        "train_ds": encode(train),
        "test_ds": encode(validation),
    }


options = {"num_epochs": args.epochs, "batch_size": 32, "best": Best("loss"), "progress": False}
results = sweep(build, {"lr": [1e-3, 1e-2]}, seeds=range(5), name="folds", **options)
print(results)

logits = 0  # the five models of the best setting vote
for hparams, run in results.runs:
    if hparams["lr"] == results.rows[0]["hparams"]["lr"]:
        model = load_ckpt(build(hparams)["model"], run.best.path)
        logits += predict(model, encoder(rest.iloc[folds[hparams["seed"]][0]])(test))
encode = encoder(rest)
linear = LogisticRegression().fit(encode(rest).drop(columns="target"), rest["target"])
baseline = linear.score(encode(test).drop(columns="target"), test["target"])
print(f"test accuracy: MLP {np.mean(logits.argmax(-1) == test['target']):.3f}, logistic regression {baseline:.3f}")
