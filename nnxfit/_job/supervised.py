"""Describing the data sets that have inputs, labels and a loss function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.task import PADDING, USUAL, Task, ignored_by
from nnxfit._job import declared, inferred, next_token
from nnxfit._job.declared import Declaration
from nnxfit._job.fields import CallReader, source_of
from nnxfit._job.inferred import Trial
from nnxfit._job.labels import any_counts, by_name, counted, has_label, label_problem, pad_tokens, warn_if_none_counts
from nnxfit._job.uses import Traced, Tracer, Use, by_form
from nnxfit._steps import classes
from nnxfit._steps.classes import Convention, Head
from nnxfit._steps.losses import LossFn
from nnxfit._steps.supervised import Supervised, paired, require_equal_lengths
from nnxfit._types import PyTree
from nnxfit.data._fields import MASK, Batch
from nnxfit.data._source import Source


@dataclass(frozen=True, kw_only=True)
class Described:
    """The steps for a data set, with the check of its labels and its lines in the banner."""

    steps: Supervised
    reader: CallReader
    declared: Task | None = None
    trials: Mapping[str, Trial] = field(default_factory=dict)  # for each array of labels, with a loss that was tried
    is_text: bool = False  # whether the job is to predict the next token
    is_sure: bool = True
    padded: bool = False  # whether labels that are left out were seen
    check_tokens: Callable[[Batch], None] | None = None
    obstacle: str | None = None  # why the score depends on the size of the batches

    @property
    def head(self) -> Head | None:
        return self.steps.heads.get("")

    def check(self, batch: Batch, *, may_be_mixed: bool = False) -> None:
        """Refuses what the job cannot take, and warns of what it may misread. `batch` is on the host."""
        steps = self.steps
        if batch.weights is not None and not (np.isfinite(batch.weights) & (batch.weights >= 0)).all():
            raise ValueError("sample_weight must be finite and not negative.")
        if self.check_tokens:
            self.check_tokens(batch)
        for name, labels in by_name(batch.labels).items():
            kept = counted(labels, batch.weights if steps.takes_weights else None)
            if (
                (head := steps.heads.get(name))
                and head.form == "index"
                and not (steps.masks and (steps.masks_loss or self.declared))
            ):
                self._warn_of_masked(head, labels, batch)
            if name in self.trials:
                self.trials[name].warn_of_strays(kept, self.reader, drops_padding=steps.padding is not None)
            elif head and (self.declared or not steps.loss_fn or steps.loss_fn.is_cross_entropy):
                soft = may_be_mixed or bool(self.declared or steps.loss_fn)
                if problem := label_problem(head, kept, steps.ignored, soft=soft, zero_rows=bool(steps.loss_fn)):
                    raise ValueError(f"{name}: {problem}" if name else problem)
            if self._hands_on_padding and (kept == PADDING).any():
                self.reader.warn_once(
                    "Some labels are -100, and loss_fn gets them as they are, since none were seen at the start. Leave "
                    "them out in the loss, and say so with Task(..., ignore=None). Or return a loss for each label."
                )

    def facts(self) -> dict[str, str]:
        fields, steps, task = self.reader.fields, self.steps, self.declared
        task = task or (steps.loss_fn.ours.task if steps.loss_fn and steps.loss_fn.ours else None)
        unknown = task.kind if task else "targets that are not classes"
        parts = [describe_head(head, name) for name, head in steps.heads.items()] or [unknown]
        parts = parts if self.is_sure else ["not sure"]
        shifted = ", shifted by one to predict the next token" if steps.shifts else ""
        parts.append(f"labels in {source_of(fields.labels or ())}{shifted}")
        default = "mean squared error" if task and task.kind == "regression" else "cross-entropy"
        parts.append(f"loss: {steps.loss_fn.name if steps.loss_fn else default}")
        if fields.weights and steps.takes_weights:
            parts.append(f"weighted by {source_of(fields.weights)}")
        if self.padded:
            parts.append(f"labels of {' and '.join(map(str, steps.ignored))} are left out")
        call = self.reader.call.describe({name: source_of(place) for name, place in fields.inputs.items()})
        return {"call": call, "task": "; ".join(parts)}

    @property
    def _hands_on_padding(self) -> bool:
        task, loss_fn = self.declared, self.steps.loss_fn
        promised = task is not None and task.ignore == PADDING and task.kind != "other" and not self.padded
        return promised and loss_fn is not None and not loss_fn.is_cross_entropy and not self.steps.padding

    def _warn_of_masked(self, head: Head, labels: np.ndarray, batch: Batch) -> None:
        mask = batch.inputs.get(MASK)
        if getattr(mask, "shape", None) != labels.shape or batch.weights is not None:
            return
        masked = labels[mask == 0]
        if ((masked >= 0) & (masked < head.classes) & ~np.isin(masked, head.left_out)).any():
            self.reader.warn_once(
                "Some labels count in the loss although attention_mask is 0 there. If they are padding, make them -100."
            )


def describe_head(head: Head, name: str = "") -> str:
    kinds = {
        "index": f"{head.classes:,} classes",
        "one-hot": f"{head.classes:,} classes, one-hot",
        "binary": "2 classes, from one output",
        "tags": "tags, each a yes or no",
        "values": "regression",
    }
    left_out = f", of which the loss leaves out {list(head.left_out)!s:.60}" if head.left_out else ""
    return f"{name}: " * bool(name) + kinds[head.form] + left_out + ", as probabilities" * head.are_probabilities


@dataclass(frozen=True)
class Describer:
    """Describes data sets. Those with the same form of batch share a description, made from all their labels."""

    tracer: Tracer
    reader: CallReader
    loss_fn: LossFn | None
    said: Declaration

    def __call__(self, uses: Sequence[Use]) -> dict[Source, Described]:
        found: dict[Source, Described] = {}
        for group in by_form(uses):
            outputs = self.tracer.trace(partial(self._forward, group[-1]), group[-1])
            alike = [use for use in uses if use not in group and _label_form(use) == _label_form(group[-1])] + group
            describe = self._follow if self.said.task else self._infer
            for use, described in zip(group, describe(outputs, alike, group), strict=True):
                found[use.source] = self._with_warnings(described, outputs, use)
        return found

    def _forward(self, use: Use, model: nnx.Module, batch: Batch) -> PyTree:
        """For the default loss, the logits by name. For another, the outputs as they are."""
        call = self.reader.call
        try:
            outputs = call(model, batch.inputs, jax.random.key(0), training=use.trains)
        except Exception as error:
            inputs = {name: str(jax.tree.map(jnp.shape, each)) for name, each in batch.inputs.items()}
            error.add_note(f"nnxfit gave the model these shapes from {use.source.name}: {call.describe(inputs)}")
            raise
        require_equal_lengths(outputs, batch)
        if self.loss_fn is not None:
            if not self.said.task and not jax.config.jax_disable_jit:
                self.loss_fn(outputs, batch.labels, jnp.int32(1))  # so that its mistakes come before any doubt
            return outputs
        pairs = paired(outputs, batch.labels)
        for pair in () if self.said.task else pairs.values():
            classes.require_form(*pair)
        if "" not in pairs and len(jax.tree.leaves(outputs)) > len(pairs):
            self.reader.warn_once(
                f"Only the outputs {list(pairs)} have labels, so the loss ignores the model's others."
            )
        return {name: logits for name, (logits, _) in pairs.items()}

    def _follow(self, outputs: Traced, alike: list[Use], group: list[Use]) -> list[Described]:
        assert self.said.task is not None
        with self.tracer.layout.active(), classes.convention(Convention.of(self.said.task, None)):
            steps, padded = declared.steps_for(self.said.task, self.reader.call, self.loss_fn, outputs.types, alike)
        for use in group if steps.shifts else ():
            next_token.refuse_shifted_labels(self.reader, use, self.said.task)
        return [
            Described(steps=steps, reader=self.reader, declared=self.said.task, is_text=steps.masks, padded=padded)
        ] * len(group)

    def _infer(self, outputs: Traced, alike: list[Use], group: list[Use]) -> list[Described]:
        loss_fn, types = self.loss_fn, outputs.types
        steps = Supervised(call=self.reader.call, loss_fn=loss_fn, has_accuracy=not loss_fn or _is_plain(types, group))
        trials, chosen = dict[str, Trial](), dict[str, PyTree]()
        padded = any(use.source.padding and use.source.padding.pads_labels for use in alike)
        if loss_fn is None or loss_fn.is_cross_entropy:
            ours = loss_fn and loss_fn.ours
            chosen = {"": paired(types, group[-1].first.labels)[""][0]} if ours else types
            heads, seen = inferred.heads_by_labels(chosen, alike, ours.left_out if ours else (), in_full=bool(ours))
            heads = {name: replace(h, are_probabilities=outputs.is_sigmoid(chosen[name])) for name, h in heads.items()}
            steps, padded = replace(steps, heads=heads, ignored=ignored_by(ours.task if ours else None)), padded or seen
        elif loss_fn.ours:
            heads = inferred.heads_of_a_regression(types, alike) if steps.has_accuracy else {}
            padded = steps.has_accuracy and (padded or (bool(heads) and has_label(alike, (PADDING,))))
            steps = replace(steps, heads=heads, padding="weight" if padded else None)
        else:
            for name in by_name(group[-1].first.labels):
                trials[name], chosen[name] = inferred.try_outputs(
                    loss_fn, outputs, alike, name, wants_accuracy=self.said.wants_accuracy
                )
            steps = replace(steps, heads={name: each.head for name, each in trials.items() if each.head})

        name = next((name for name, each in by_name(types).items() if each is chosen.get("")), "")
        finder = next_token.ShiftFinder(self.tracer, self.reader, name, trials.get(""), self.said.usual)
        shifts = [finder(steps.heads.get(""), use) for use in group]
        texts = [use for use, shift in zip(group, shifts, strict=True) if shift.is_text]
        masked = any(map(next_token.has_padding, texts))
        if trials:
            steps = inferred.around_a_loss(steps, trials, types, alike, padded, masked)
            if texts and trials[""].counts_padding() and not (steps.padding or steps.heads[""].left_out):
                steps = replace(steps, masks_loss=False)
            padded = steps.padding == "weight"

        def describe(use: Use, shift: next_token.Shift) -> Described:
            own = replace(steps, has_accuracy=steps.has_accuracy and shift.is_sure)
            if shift.is_text and (shift.shifts or masked or steps.heads[""].may_be_padded or steps.heads[""].left_out):
                own = replace(
                    own, shifts=shift.shifts, masks=True, pad_tokens=pad_tokens(use, steps.heads[""].left_out)
                )
            return Described(
                steps=own,
                reader=self.reader,
                trials=trials,
                is_text=shift.is_text,
                is_sure=shift.is_sure and not (steps.has_accuracy and trials.get("", Trial()).doubt),
                padded=padded,
                check_tokens=shift.check,
            )

        return list(map(describe, group, shifts))

    def _with_warnings(self, described: Described, outputs: Traced, use: Use) -> Described:
        steps, loss_fn, warn = described.steps, self.loss_fn, self.reader.warn_once
        if self.said.usual is USUAL["other"] and loss_fn is None:
            warn("The model has no head, so its features are taken for logits. Pass classes= to pretrained, or task=.")
        takes_logits = (
            self.said.task.outputs == "logits" if self.said.task else loss_fn is None or loss_fn.is_cross_entropy
        )
        is_squashed = outputs.sigmoids and len(outputs.sigmoids) == len(jax.tree.leaves(outputs.types))
        if takes_logits and is_squashed and any(head.form != "values" for head in steps.heads.values()):
            warn(
                "The model ends in a sigmoid, and its outputs are taken for logits. Remove the sigmoid, or pass "
                "task=Task(..., outputs='probabilities')."
            )
        if self.reader.tokens_are_labels(use.first):
            next_token.require_known_padding(use, steps, is_text=described.is_text)
        if use.trains:
            warn_if_none_counts(use, partial(any_counts, steps))
        if loss_fn is None:
            return described
        if not use.trains and not loss_fn.ours and use.source.steps != 1:
            with self.tracer.layout.active(), classes.convention(Convention.of(self.said.task, described.head)):
                described = replace(described, obstacle=declared.obstacle(loss_fn, outputs.types, use.first.labels))
        if not use.trains and not self.said.task:
            doubt = "" if described.is_sure else described.trials.get("", Trial()).doubt
            inferred.warn_of_scores(self.reader, loss_fn.name, doubt, described.obstacle)
        if not steps.takes_weights:
            warn(
                f"sample_weight is ignored. It cannot be applied to {loss_fn.name}, whose value for a batch is not the "
                "mean of its values for the examples alone. Return a loss for each example or a Mean, or apply the "
                "weights yourself in train_step=gradient_step(objective)."
            )
        return described


def _is_plain(outputs: PyTree, group: list[Use]) -> bool:
    return hasattr(outputs, "shape") and hasattr(group[-1].first.labels, "shape")


def _label_form(use: Use) -> list[tuple[str, int, tuple[int, ...]]]:
    return [(name, x.ndim, x.shape[1:][-1:]) for name, x in by_name(use.first.labels).items()]
