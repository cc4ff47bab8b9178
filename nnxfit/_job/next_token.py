"""Labels that equal the input tokens. They must be shifted by one, or the model learns to copy its input."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base import cluster, devices
from nnxfit._base.graph import by_path, replaced
from nnxfit._base.task import Task, ignored_by
from nnxfit._job.fields import CallReader
from nnxfit._job.inferred import Trial
from nnxfit._job.labels import by_name
from nnxfit._job.uses import Tracer, Use
from nnxfit._steps.classes import Head
from nnxfit._steps.supervised import Supervised, paired, real_positions
from nnxfit._types import PyTree
from nnxfit.data._fields import MASK, TOKENS, Batch, label_key, spec_of

# Reading stops once this many labels differ from their inputs, if they are most of those read.
_ENOUGH_OTHERS = 4096
# Masked-LM labels equal their inputs here and there, and hardly ever at this many positions in a row.
_LEAST_RUN = 4
_LOGITS_COMPARED = 64
_ROWS_AT_ONCE = 4096
_BY_HAND = "To predict the next token, give the inputs tokens[:-1] and the labels tokens[1:]."
_DECLARE = "To predict the next token, pass task='next_token'."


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
        for mask in (batch.inputs.get(MASK), batch.mask, batch.weights):
            if getattr(mask, "shape", None) == labels.shape:
                counted &= np.asarray(mask) != 0
        differ = counted & (labels != tokens)
        same, changes = counted & ~differ, tokens[..., 1:] != tokens[..., :-1]
        runs = (same[..., 1:] & same[..., :-1] & changes).sum(-1)
        same[..., :-1] &= changes  # where a token repeats, its label is the same whether it has been shifted or not
        return np.array([same.sum(), differ.sum(), ((runs >= _LEAST_RUN) & ~differ.any(-1)).sum()])

    def survey(self, batches: Iterable[Batch]) -> np.ndarray:
        def read() -> list[int]:
            total = np.zeros(3, int)
            for batch in batches:
                total += self.counts(batch)
                if total[1] > max(_ENOUGH_OTHERS, total[0]):
                    break
            return total.tolist()

        return np.sum(cluster.together(read), axis=0)


class Shift(NamedTuple):
    is_text: bool = False  # whether the job is to predict the next token
    shifts: bool = False
    check: Callable[[Batch], None] | None = None  # that later batches agree with those that were seen
    is_sure: bool = True


@dataclass(frozen=True)
class ShiftFinder:
    """Infers whether a data set's labels are to be shifted.

    Attributes:
        output: the name of the logits among the model's outputs.
        trial: what is known of the user's loss, if it was tried.
        usual: what a pretrained model is usually trained for.
    """

    tracer: Tracer
    reader: CallReader
    output: str
    trial: Trial | None
    usual: Task | None

    def __call__(self, head: Head | None, use: Use) -> Shift:
        trial, reader, first = self.trial, self.reader, use.first
        if trial and trial.probe and trial.probe.works and not head:
            return Shift()  # the loss was seen not to compare an output with its own label, so it shifts them itself
        argument, named = _tokens_argument(reader, first)
        is_causal = self.usual is not None and self.usual.kind == "next_token"
        if head is None or head.form != "index" or not _are_tokens(first.inputs.get(argument), first.labels):
            for name in by_name(first.labels) if named or TOKENS in _leaves_by_name(first.inputs) else ():
                _warn_if_copies(
                    use, partial(_tokens_of_call, argument, name), f"nnxfit cannot shift them here. {_BY_HAND}"
                )
            return Shift()
        copies, serve = Copies(argument, head.left_out), reader.tokens_are_labels(first)
        same, others, copied_rows = (1, 0, 0) if serve else copies.survey(use.as_stepped())
        if same <= others and not copied_rows:
            return Shift(is_causal, check=partial(_warn_of_later_copies, copies, use) if named else None)

        sees = ("own" if is_causal else "later") if self.usual else self._what_outputs_see(first, argument)
        if sees == "earlier" or (sees == "later" and (others or not named)):
            return Shift(is_text=sees == "earlier")  # a model that shifts its own inputs, a denoiser or an autoencoder
        found = f"{same / (same + others):.0%} of the labels" if others else "The labels"
        found += f" of {use.source.name} equal the input tokens, and are"
        if sees == "later":
            reader.warn_once(
                f"{found} not shifted, since the model sees later tokens. It is scored on copying its input. For a "
                "masked language model, mask some inputs and make the other labels -100. For a causal one, use a "
                "causal mask."
            )
        elif others or not (named or is_causal) or (trial and not trial.aligns):
            hint = "" if named else f" Or name the inputs {TOKENS!r}."
            reader.warn_once(f"{found} not shifted, so the model is scored on copying its input. {_DECLARE}{hint}")
        else:
            if sees is None:
                reader.warn_once(
                    f"{found} shifted by one, although it is not sure that the model needs that, so no accuracy is "
                    "reported. If it does, pass task='next_token'. If it shifts its own inputs, pass "
                    "Task('next_token', shift=False)."
                )
            return Shift(is_text=True, shifts=True, check=partial(_require_copies, copies), is_sure=sees is not None)
        return Shift()

    def _what_outputs_see(self, first: Batch, argument: str) -> Literal["earlier", "own", "later"] | None:
        """The last token that a position's output depends on, found by changing a token in one of the data's texts."""
        tokens, real = np.asarray(first.inputs[argument]), real_positions(first)
        real = np.ones(tokens.shape, bool) if real is None else np.asarray(real)
        # A token is replaced by the one before it. The best places are inside a text, away from what may be padding.
        merit = (tokens[:, 1:] != tokens[:, :-1]) * (1 + (real & (tokens != 0))[:, :-1] * (real & (tokens != 0))[:, 1:])
        merit[:, :-1] += (merit[:, :-1] > 0) * (merit[:, 1:] > 1)
        row = int((merit == merit.max()).sum(1).argmax())
        places = np.flatnonzero(merit[row] == merit.max()) + 1
        graph, spec = self.tracer.graph(training=False), spec_of(first)
        text = jax.tree.map(lambda x: np.asarray(x[row : row + 1] if x.shape[:1] == (spec.size,) else x), first)

        def some_logits(model: PyTree, inputs: dict[str, PyTree]) -> jax.Array:
            outputs = self.reader.call(model, inputs, jax.random.key(0), training=False)
            logits = by_name(outputs)[self.output] if self.output else paired(outputs, text.labels)[""][0]
            return logits[0, :, :_LOGITS_COMPARED].astype(jnp.float32)

        @jax.jit
        def forward(arrays: PyTree, inputs: dict[str, PyTree]) -> jax.Array:
            """Weights that start at zero would hide what they later let through."""
            noise = {i: 0.1 * jnp.sin(jnp.arange(1.0, arrays[i].size + 1) ** 1.5) for i in zeros}
            filled = {i: arrays[i] + x.reshape(arrays[i].shape).astype(arrays[i].dtype) for i, x in noise.items()}
            return graph.apply(some_logits, replaced(arrays, filled), inputs)

        cuts = sorted({int(places[len(places) // 3]), int(places[2 * len(places) // 3])})
        texts = [
            np.where(np.arange(tokens.shape[1]) == cut, tokens[row, cut - 1], tokens[[row]]) for cut in (-1, *cuts)
        ]
        try:
            with self.tracer.layout.active():
                params = {i: graph.arrays[i] for i in graph.select(nnx.Param)}
                zeros = [i for i, any_ in jax.jit(partial(jax.tree.map, jnp.any))(params).items() if not any_]
                before, *after = devices.to_host([forward(graph.arrays, text.inputs | {argument: x}) for x in texts])
        except Exception:  # as for a model that takes batches of one size only. A mistake is raised by the step.
            return None
        seen = set()
        for cut, changed in zip(cuts, after, strict=True):
            change = np.nan_to_num(np.abs(changed - before)).max(1)
            if (felt := np.flatnonzero(change > 1e-4 * change.max())).size:
                seen.add(np.sign(cut - felt[0]))
        return "later" if 1 in seen else "own" if 0 in seen else "earlier" if seen else None


def has_padding(use: Use) -> bool:
    """Whether a mask shows padding in the texts that are in memory."""
    masks = (real_positions(batch) for batch in (use.in_memory() if use.augmented is None else [use.first]))
    return any(cluster.together(lambda: any(mask is not None and not mask.all() for mask in masks)))


def refuse_shifted_labels(reader: CallReader, use: Use, task: Task) -> None:
    """For a task that shifts them."""
    argument, _ = _tokens_argument(reader, use.first)
    if reader.tokens_are_labels(use.first) or not _are_tokens(use.first.inputs.get(argument), use.first.labels):
        return

    def with_next_tokens(batch: Batch) -> Batch:
        return Batch({argument: batch.inputs[argument][:, 1:]}, batch.labels[:, :-1])

    copies = Copies(argument, ignored_by(task))
    if (
        copies.survey(map(with_next_tokens, [use.first]))[0]
        > sum(counts := copies.survey([use.first])[:2]) / 2
        > counts[0]
    ):
        raise ValueError(
            f"The labels of {use.source.name} are the next tokens already, and the task would shift them again. Pass "
            "task=Task('next_token', shift=False), or give labels that equal the inputs."
        )


def require_known_padding(use: Use, steps: Supervised, *, is_text: bool) -> None:
    """For tokens that serve as their own labels."""
    if not is_text:
        raise ValueError(
            f"{use.source.name} has no labels, and it is not sure that the loss is to get the tokens shifted by one. "
            "Pass task='next_token', or Task('next_token', shift=False) if the loss shifts them."
        )
    values = use.source.padding.values() if use.source.padding else set()
    if values - set(steps.ignored) and real_positions(use.first) is None:
        raise ValueError(
            f"The tokens of {use.source.name} are padded and serve as the labels, and nothing marks the padding. Give "
            f"each example an {MASK!r}, or pass task=Task('next_token', ignore={min(values):g})."
        )


def warn_of_own_step(use: Use, step: str, left_out: tuple[int, ...] = ()) -> None:
    """For code of the user's that gets the labels as they are. `step` says what is known of it."""
    if isinstance(use.first, Mapping) and (key := label_key(use.first)) is not None:
        advice = f"{step}. To predict the next token, compare logits[:, :-1] with labels[:, 1:]."
        _warn_if_copies(use, lambda batch: Batch(batch, batch[key]), advice, left_out)


def _tokens_argument(reader: CallReader, first: Batch) -> tuple[str, bool]:
    """The model's argument that may get tokens, and whether its name or its field's says so."""
    named = [name for name, place in reader.fields.inputs.items() if TOKENS in (name, *place[-1:])]
    return next(iter([name for name in named if name in first.inputs] or first.inputs), ""), bool(named)


def _leaves_by_name(inputs: PyTree) -> dict[str, PyTree]:
    return {path[-1]: leaf for path, leaf in by_path(inputs).items()}


def _tokens_of_call(argument: str, labels: str, batch: Batch) -> Batch:
    """The tokens and their mask, from any depth of the model's arguments, with one array of the labels."""
    leaves = _leaves_by_name(batch.inputs)
    return batch._replace(inputs={TOKENS: leaves.get(argument)} | leaves, labels=by_name(batch.labels)[labels])


def _warn_if_copies(use: Use, read: Callable[[PyTree], Batch], advice: str, left_out: tuple[int, ...] = ()) -> None:
    first = read(use.first)
    if _are_tokens(first.inputs.get(TOKENS), first.labels):
        same, others, _ = Copies(TOKENS, left_out).survey(map(read, use.as_stepped()))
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


def _warn_of_later_copies(copies: Copies, use: Use, batch: Batch) -> None:
    if copies.counts(batch)[2]:
        use.source.reader.warn_once(
            f"In some examples of {use.source.name} the labels equal {TOKENS}. Those read at the start do not, so none "
            f"are shifted, and these are scored on copying the input. {_BY_HAND}"
        )
