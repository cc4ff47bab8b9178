"""Shadow models: which examples each trains on, and training them as a sweep."""

import functools
import io
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnxfit._base import checks, files
from nnxfit._inference import predict
from nnxfit._store.model import load_ckpt
from nnxfit._sweep.sweep import Build, fit_arguments_from, sweep
from nnxfit._types import Data
from nnxfit.data._batches import DEFAULT_BATCH_SIZE, Batches
from nnxfit.data._examples import is_whole_set
from nnxfit.data._fields import common_length
from nnxfit.privacy._audit import (
    DEFAULT_FPRS,
    Audit,
    audit_scores,
    checked_fprs,
    confidence,
    inputs_and_labels,
    membership_tests,
)


def membership_masks(
    num_models: int, num_examples: int, pkeep: float = 0.5, seed: int = 0, *, first: int | None = None
) -> np.ndarray:
    """Chooses each model's training examples, so that each example is in exactly `int(pkeep * num_models)` models.

    Args:
        num_models: the number of models.
        num_examples: the size of the data set.
        pkeep: the fraction of the models that train on each example.
        seed: the same seed gives the same choice.
        first: chooses only among this many examples from the start. None means all.

    Returns:
        A boolean array shaped `(num_models, num_examples)`, true where a model trains on an example.

    >>> from nnxfit.privacy import membership_masks
    >>> membership_masks(4, 5, first=3).sum(axis=0).tolist()
    [2, 2, 2, 0, 0]
    """
    num_models = checks.whole("num_models", num_models)
    draws, allowed = _draws(num_models, num_examples, pkeep, seed, first)
    if (count := int(pkeep * num_models)) == 0:
        raise ValueError(
            f"pkeep={pkeep} of {num_models} models puts no example in any model. Increase pkeep or num_models."
        )
    return (draws.argsort(axis=0) < count) & allowed


def random_subset(num_examples: int, pkeep: float = 0.5, seed: int = 0, *, first: int | None = None) -> np.ndarray:
    """Chooses a random subset of a data set, such as the training examples of a model to audit.

    Args:
        num_examples: the size of the data set.
        pkeep: the probability that an example is chosen.
        seed: the same seed gives the same choice.
        first: chooses only among this many examples from the start. None means all.

    Returns:
        A boolean for each example, true if it is chosen.

    >>> from nnxfit.privacy import random_subset
    >>> round(float(random_subset(10_000, pkeep=0.3).mean()), 1)
    0.3
    """
    draws, allowed = _draws(1, num_examples, pkeep, seed, first)
    return (draws[0] < pkeep) & allowed


def _draws(rows: int, num_examples: int, pkeep: float, seed: int, first: int | None) -> tuple[np.ndarray, np.ndarray]:
    num_examples = checks.whole("num_examples", num_examples)
    if checks.positive("pkeep", pkeep) > 1:
        raise ValueError(f"pkeep must be above 0 and at most 1, got {pkeep}.")
    allowed = np.arange(num_examples) < (num_examples if first is None else checks.whole("first", first))
    # Drawn example by example, so that an example's row does not depend on how many follow it. The stream
    # depends on the number of rows, so that one subset is independent of the masks of the same seed.
    return np.random.RandomState([checks.seed(seed), rows]).random_sample((num_examples, rows)).T, allowed


def train_shadows(
    build: Build,
    data: Data,
    *,
    num_models: int = 16,
    pkeep: float = 0.5,
    seed: int = 0,
    first: int | None = None,
    only: Iterable[int] | None = None,
    hparams: Mapping[str, object] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    name: str = "shadows",
    **sweep_arguments: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Trains models on the subsets of `membership_masks`, and scores each on every example.

    The runs form a `sweep`, so a second call trains only the models that are missing. The model that each run keeps is
    the one that is scored. Each run's folder gets `mask.npy` and `scores.npy`.

    Args:
        build: as for `sweep`. Its hparams include "shadow", the model's number, and a "seed" of its own.
        data: whole arrays, as `(inputs, labels)` or a dict. Steps get `(inputs, labels)` batches.
        num_models: the number of shadow models.
        pkeep: the fraction of the models that train on each example.
        seed: decides the subsets, and each model's own seed.
        first: uses only this many examples from the start of the data. None means all.
        only: the numbers of the models to train now. None means all.
        hparams: more settings for `build`. If they change, the models are trained again.
        batch_size: the number of examples in a batch. It is lowered to the size of the smallest subset if needed.
        name: the name of the sweep's folders.
        **sweep_arguments: passed to `sweep`, and through it to `fit`.

    Returns:
        `(masks, scores)` for `audit_scores`, each shaped `(models, examples)`. Models that diverged are left out.

    >>> from nnxfit import privacy
    >>> def build(hparams):
    ...     return nnx.Linear(32, 2, rngs=nnx.Rngs(hparams["seed"])), optax.sgd(0.1)
    >>> data = (np.eye(32), np.arange(32) % 2)
    >>> masks, scores = privacy.train_shadows(build, data, num_models=2, num_epochs=1, progress=False)
    >>> scores.shape, set(masks.sum(axis=0).tolist())  # each example trained one of the two models
    ((2, 32), {1})
    """
    if not is_whole_set(data):
        raise TypeError(f"data must be whole arrays, as (inputs, labels) or a dict, got {checks.brief(data)}.")
    count = None if first is None else checks.whole("first", first)
    arrays = jax.tree.map(lambda array: array[:count], inputs_and_labels(data))
    masks = membership_masks(num_models, common_length(arrays), pkeep, seed)
    numbers = range(len(masks)) if only is None else [checks.whole("only", number, 0) for number in only]
    if any(number >= len(masks) for number in numbers):
        raise ValueError(f"only must hold numbers below num_models={num_models}, got {list(numbers)}.")
    batch_size = min(checks.whole("batch_size", batch_size), int(masks.sum(axis=1).min()) or 1)

    @functools.wraps(build)  # the sweep tells recipes apart by name
    def build_shadow(settings: dict[str, Any]) -> dict[str, Any]:
        subset = jax.tree.map(lambda array: array[masks[settings["shadow"]]], arrays)
        # Subsets differ in size, so a short last batch would be compiled anew for each model.
        return fit_arguments_from(build(settings)) | {"train_ds": Batches(subset, batch_size, drop_remainder=True)}

    digest = 0
    for array in (masks, *jax.tree.leaves(arrays)):
        digest = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, digest)
    common = {**(hparams or {}), "batch_size": batch_size, "subsets": f"{digest:08x}"}
    settings = [common | {"shadow": number, "seed": (seed * len(masks) + number) % 2**32} for number in numbers]
    kept, scores = [], []
    for each, run in sweep(build_shadow, settings, name=name, **sweep_arguments).runs:
        if run.status == "diverged" or run.best is None or run.ckpt_dir is None:
            warnings.warn(f"Shadow model {each['shadow']} diverged, and is left out.", stacklevel=2)
            continue
        if not (path := run.ckpt_dir / "scores.npy").exists():
            model = load_ckpt(fit_arguments_from(build(dict(each)))["model"], run.best.path)
            _save(run.ckpt_dir / "mask.npy", masks[each["shadow"]])
            _save(path, confidence(predict(model, arrays[:1]), arrays[1]))
        kept.append(each["shadow"])
        scores.append(np.load(path, allow_pickle=False))
    return masks[kept], np.reshape(scores, (len(kept), masks.shape[1]))


def audit(
    build: Build,
    data: Data,
    *,
    num_models: int = 16,
    pkeep: float = 0.5,
    fprs: Sequence[float] = DEFAULT_FPRS,
    **shadow_arguments: Any,
) -> Audit:
    """Trains shadow models with `train_shadows`, and audits each against the others with `audit_scores`.

    Args:
        build: makes a model and its optimizer, as for `train_shadows`.
        data: whole arrays, as `(inputs, labels)` or a dict.
        num_models: the number of shadow models.
        pkeep: the fraction of the models that train on each example.
        fprs: the false positive rates at which to report the true positive rate.
        **shadow_arguments: passed to `train_shadows`.

    Returns:
        An `Audit`, in which each shadow model is the target in turn.

    >>> from nnxfit import privacy
    >>> def build(hparams):
    ...     return nnx.Linear(32, 2, rngs=nnx.Rngs(hparams["seed"])), optax.sgd(0.1)
    >>> data = (np.eye(32), np.arange(32) % 2)
    >>> report = privacy.audit(build, data, num_models=6, num_epochs=1, progress=False)
    >>> report.results["online"]["auc"].shape  # a value for each target
    (6,)
    """
    checked_fprs(fprs)
    trial = membership_masks(num_models, 64, pkeep)
    membership_tests(np.zeros(64), trial[1:], np.zeros(trial[1:].shape))  # too few models: say so before training
    return audit_scores(*train_shadows(build, data, num_models=num_models, pkeep=pkeep, **shadow_arguments), fprs=fprs)


def _save(path: Path, array: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, array)
    files.write_atomically(path, content.getvalue())
