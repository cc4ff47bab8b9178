"""Labels that equal the input tokens. They must be shifted by one, or the model learns to copy its input."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from nnxfit._base import cluster, devices
from nnxfit._base.graph import by_path
from nnxfit._job.tasks import OwnLoss, Use, at_hand
from nnxfit._job.tracer import Tracer
from nnxfit._steps.classes import PADDING, spread
from nnxfit._steps.fields import CallReader
from nnxfit._steps.losses import Result
from nnxfit._steps.supervised import Supervised, heads
from nnxfit._types import PyTree
from nnxfit.data._fields import LABEL_NAMES, Batch, keys_named, spec_of

TOKENS = "input_ids"

# Reading stops once this many labels differ from their inputs, if they are most of those read.
_ENOUGH_OTHERS = 4096
# Masked-LM labels equal their inputs here and there, and hardly ever at this many positions in a row.
_LEAST_RUN = 4
_LOGITS_COMPARED = 64
_ROWS_AT_ONCE = 4096
_BY_HAND = "To predict the next token, give the inputs tokens[:-1] and the labels tokens[1:]."


@dataclass(frozen=True)
class Shifted(Supervised):
    """Scores the output at each position against the label at the next."""

    def loss(self, outputs: PyTree, batch: Batch, epoch: jax.Array) -> Result:
        return super().loss(*self._aligned(outputs, batch), epoch)

    def _accuracies(self, outputs: PyTree, batch: Batch, epoch: jax.Array) -> dict[str, PyTree]:
        return super()._accuracies(*self._aligned(outputs, batch), epoch)

    def _aligned(self, outputs: PyTree, batch: Batch) -> tuple[PyTree, Batch]:
        shape = batch.labels.shape
        labels = batch.labels[:, 1:]
        weights = None if batch.weights is None else spread(batch.weights, shape)[:, 1:]
        if self.loss_fn is not None:
            outputs = jax.tree.map(lambda x: x[:, :-1] if jnp.shape(x)[:2] == shape else x, outputs)
        else:  # padding the labels is cheaper than slicing the logits, which copies them
            labels = jnp.pad(labels.astype(jnp.int32), [(0, 0), (0, 1)], constant_values=PADDING)
            weights = None if weights is None else jnp.pad(weights, [(0, 0), (0, 1)])
        return outputs, batch._replace(labels=labels, weights=weights)


@dataclass(frozen=True)
class Copies:
    """How the labels of a batch compare with the tokens in one of its inputs."""

    argument: str
    left_out: tuple[int, ...]  # the classes that the loss leaves out

    def counts(self, batch: Batch) -> np.ndarray:
        """Counts the labels that equal their token, the labels that differ, and the rows that are clearly copies."""
        tokens, labels = batch.inputs[self.argument], batch.labels
        if tokens.shape != labels.shape:
            return np.array([0, labels.size, 0])
        if len(labels) > _ROWS_AT_ONCE:  # a whole set, which may be on disk
            starts = range(0, len(labels), _ROWS_AT_ONCE)
            parts = (jax.tree.map(lambda x, at=at: x[at : at + _ROWS_AT_ONCE], batch) for at in starts)
            return np.sum([self.counts(part) for part in parts], axis=0)
        tokens = np.asarray(tokens)
        counted = (labels >= 0) & ~np.isin(labels, self.left_out)
        for mask in (batch.inputs.get("attention_mask"), batch.weights):
            if getattr(mask, "shape", None) == labels.shape:
                counted &= np.asarray(mask) != 0
        differ = counted & (labels != tokens)
        same = counted & ~differ
        runs = (same[:, 1:] & same[:, :-1] & (tokens[:, 1:] != tokens[:, :-1])).sum(1)
        # Where a token repeats, its label is the same whether it has been shifted or not.
        same[:, :-1] &= tokens[:, 1:] != tokens[:, :-1]
        return np.array([same.sum(), differ.sum(), ((runs >= _LEAST_RUN) & ~differ.any(1)).sum()])

    def survey(self, batches: Iterable[Batch]) -> np.ndarray:
        def read() -> list[int]:
            total = np.zeros(3, int)
            for batch in batches:
                total += self.counts(batch)
                if total[1] > max(_ENOUGH_OTHERS, total[0]):
                    break
            return total.tolist()

        return np.sum(cluster.together(read), axis=0)


def find_shift(
    tracer: Tracer, reader: CallReader, steps: Supervised, use: Use, own_loss: OwnLoss | None
) -> tuple[Supervised, Callable[[Batch], None] | None]:
    """The steps for one data set, and the check that its later batches agree with those that were seen.

    Args:
        own_loss: what is known of the user's loss, or None for the default one.
    """
    if own_loss and own_loss.probe and not own_loss.task:
        return steps, None  # the loss was seen not to compare an output with its own label, so it shifts them itself
    source, task = use.source, steps.tasks.get("")
    named = [name for name, place in reader.fields.inputs.items() if TOKENS in (name, *place[-1:])]
    argument = next(iter([name for name in named if name in source.first.inputs] or source.first.inputs), "")
    if task is None or task.form != "index" or not _are_tokens(source.first.inputs.get(argument), source.first.labels):
        if named or any(path[-1] == TOKENS for path in by_path(source.first.inputs)):
            _warn_if_copies(use, partial(_tokens_of_call, argument), f"nnxfit cannot shift them here. {_BY_HAND}")
        return steps, None
    copies = Copies(argument, task.left_out)
    same, others, copied_rows = copies.survey(at_hand(use))
    if same <= others and not copied_rows:
        return steps, _warning_of_copies(copies, reader, source.name) if named else None

    sees = _what_outputs_see(tracer, reader, source.first, argument)
    if sees == "earlier" or (sees == "later" and (others or not named)):
        return steps, None  # a model that shifts its own inputs, a denoiser or an autoencoder
    found = f"{same / (same + others):.0%} of the labels" if others else "The labels"
    found += f" of {source.name} equal the input tokens, and are not shifted"
    if sees == "later":
        reader.warn_once(
            f"{found}, since the model sees later tokens. It is scored on copying its input. For a masked language "
            "model, mask some inputs and make the other labels -100. For a causal one, use a causal mask."
        )
    elif others or not named or (own_loss and not own_loss.aligns):
        hint = "" if named else f" Or name the inputs {TOKENS!r}, and nnxfit shifts the labels."
        reader.warn_once(f"{found}, so the model is scored on copying its input. {_BY_HAND}{hint}")
    else:
        shifted = replace(Shifted(**vars(steps)), tasks={"": replace(task, may_be_padded=True)})
        return shifted, lambda batch: _require_copies(copies, batch)
    return steps, None


def warn_of_own_step(use: Use, step: str, left_out: tuple[int, ...] = ()) -> None:
    """For code of the user's that gets the labels as they are. `step` says what is known of it."""
    first = use.source.first
    keys = keys_named(first, LABEL_NAMES) if isinstance(first, Mapping) else []
    if len(keys) == 1:
        advice = f"{step}. To predict the next token, compare logits[:, :-1] with labels[:, 1:]."
        _warn_if_copies(use, lambda batch: Batch(batch, batch[keys[0]]), advice, left_out)


def _tokens_of_call(argument: str, batch: Batch) -> Batch:
    """The tokens and their mask, from any depth of the model's arguments."""
    leaves = {path[-1]: leaf for path, leaf in by_path(batch.inputs).items()}
    return batch._replace(inputs={TOKENS: leaves.get(argument)} | leaves)


def _warn_if_copies(use: Use, read: Callable[[PyTree], Batch], advice: str, left_out: tuple[int, ...] = ()) -> None:
    first = read(use.source.first)
    if _are_tokens(first.inputs.get(TOKENS), first.labels):
        same, others, _ = Copies(TOKENS, left_out).survey(map(read, at_hand(use)))
        if same and not others:
            use.source.reader.warn_once(
                f"The labels of {use.source.name} equal {TOKENS}, and {advice} Unshifted labels score the model on "
                "copying its input."
            )


def _are_tokens(inputs: PyTree, labels: PyTree) -> bool:
    arrays = all(isinstance(x, np.ndarray) and x.ndim == 2 for x in (inputs, labels))
    return arrays and inputs.shape == labels.shape and labels.shape[1] > 1 and inputs.dtype.kind in "iu"


def _require_copies(copies: Copies, batch: Batch) -> None:
    if copies.counts(batch)[1]:
        raise ValueError(
            f"The labels are shifted by one, since those read at the start equal {TOKENS}, but some later ones differ "
            f"from it. Make every label equal to its input or -100, or shift them all yourself. {_BY_HAND}"
        )


def _warning_of_copies(copies: Copies, reader: CallReader, name: str) -> Callable[[Batch], None]:
    def check(batch: Batch) -> None:
        if copies.counts(batch)[2]:
            reader.warn_once(
                f"In some examples of {name} the labels equal {TOKENS}. Those read at the start do not, so none are "
                f"shifted, and these are scored on copying the input. {_BY_HAND}"
            )

    return check


def _what_outputs_see(
    tracer: Tracer, reader: CallReader, first: Batch, argument: str
) -> Literal["earlier", "own", "later"]:
    """The last token that a position's output depends on, found by changing the second half of a made-up text."""
    graph, types = tracer.graph(training=False), spec_of(first).resized(1).types()
    half = types.labels.shape[1] // 2
    inputs = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), types.inputs)
    changed = inputs | {argument: inputs[argument].copy()}
    changed[argument][:, half:] = 0

    def some_logits(model: PyTree, inputs: dict[str, PyTree]) -> jax.Array:
        outputs = reader.call(model, inputs, jax.random.key(0), training=False)
        return heads(outputs, types.labels)[""][0][0, :, :_LOGITS_COMPARED].astype(jnp.float32)

    try:
        with tracer.layout.active():
            forward = jax.jit(partial(graph.apply, some_logits))
            before, after = devices.to_host([forward(graph.arrays, each) for each in (inputs, changed)])
    except Exception:  # as for a model that has no values yet. A real mistake is raised when the step is traced.
        return "own"
    change = np.nan_to_num(np.abs(after - before)).max(1)
    felt = change > 1e-4 * change.max()
    return "later" if felt[:half].any() else "earlier" if felt.any() and not felt[half] else "own"
