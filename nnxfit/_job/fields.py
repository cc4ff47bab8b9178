"""Which field of a batch is an input, the labels or the weights. The rules are in docs/models.md."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from nnxfit._base.checks import brief
from nnxfit._base.graph import by_path, eval_graph, types_of
from nnxfit._base.names import columns_of
from nnxfit._base.task import PADDING, Task, is_usual
from nnxfit._base.text import some
from nnxfit._job.call import Call
from nnxfit._types import PyTree, RawItem
from nnxfit.data._fields import (
    ANSWER_MASKS,
    INPUT_NAMES,
    LABEL_NAMES,
    MASK,
    POSITIONS,
    SEGMENTS,
    TOKENS,
    WEIGHTS,
    Batch,
    count_examples,
    is_packed,
    keys_named,
    label_key,
    lengths,
)
from nnxfit.data._reader import (
    BatchReader,
    NotConverted,
    fields_of,
    has_arrays,
    is_column,
    is_table,
    listed_fields,
    stack_rows,
    to_numpy,
)
from nnxfit.data._tables import Tables

# The keys that lead to a field. () is the whole item.
Place = tuple[Hashable, ...]

_WEIGHT_NAMES = frozenset({WEIGHTS})


@dataclass(frozen=True)
class Fields:
    """Where each part of a `Batch` lies in what a loader yields."""

    inputs: dict[str, Place]
    labels: Place | None = None
    weights: Place | None = None
    stacked: frozenset[Hashable] = frozenset()  # the fields that are lists with a row for each example
    mask: Place | None = None
    tokens_are_labels: bool = False
    answers: tuple[Place, ...] = ()  # masks of the tokens that have a label

    def pick(self, item: RawItem, convert: Callable[[RawItem], PyTree]) -> Batch:
        def read(place: Place | None) -> PyTree:
            if place is None:
                return None
            value = item
            for key in place:
                value = value[key]
            if (field := stack_rows(value) if place and place[0] in self.stacked else convert(value)) is None:
                raise TypeError(
                    f"The {'labels' if place == self.labels else 'inputs'} are not numbers: see {source_of(place)}. "
                    "Encode text as integers first, for instance with np.unique(labels, return_inverse=True)."
                )
            return field

        inputs, labels = {name: read(place) for name, place in self.inputs.items()}, read(self.labels)
        if self.tokens_are_labels and isinstance(labels, np.ndarray):
            labels = labels.view()  # so that `Padding` pads them as the inputs that they are
        for mask in map(read, self.answers):
            if np.shape(mask) != np.shape(labels):
                raise ValueError(
                    f"{source_of(self.answers[0])} must have the labels' shape, {np.shape(labels)}, got {mask.shape}."
                )
            labels = (mask != 0) * (labels.astype(np.int32) - PADDING) + PADDING  # for NumPy's arrays and JAX's
        return Batch(inputs, labels, read(self.weights), read(self.mask))

    def unused(self, item: RawItem, place: Place = ()) -> Iterator[Place]:
        """The numeric fields that play no part."""
        used = [each for each in (*self.inputs.values(), self.labels, self.weights, self.mask) if each is not None]
        used += self.answers
        if any(each[: len(place)] == place and each != place for each in used):
            for key, value in fields_of(item).items():
                yield from self.unused(value, (*place, key))
        elif place not in used and _is_numeric(item):
            yield place


class CallReader(BatchReader):
    """Makes a `Batch` for one model of each item. It decides once for each structure of item.

    Args:
        needs_labels: whether the batches are for a loss. If not, any labels are passed over.
        may_have_labels: whether an item may be more than the inputs.
        on_mesh: gives the context in which the model can be traced.
    """

    def __init__(
        self,
        model: nnx.Module,
        *,
        task: Task | None = None,
        needs_labels: bool = True,
        may_have_labels: bool = True,
        on_mesh: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        super().__init__(task, tables=Tables(task and task.labels, columns_of(model)))
        self.call, self.needs_labels = Call.of(model), needs_labels
        self._model, self._may_have_labels, self._on_mesh = model, may_have_labels, on_mesh
        self._known: dict[Hashable, Fields] = {}
        self._columns: dict[Hashable, list[Hashable]] = {}
        self.ignored: list[str] = []

    @property
    def fields(self) -> Fields:
        """Those of the first item that was read."""
        return next(iter(self._known.values()))

    def tokens_are_labels(self, batch: Batch) -> bool:
        """Whether this batch came without labels, and has its input tokens in their place."""
        serving = any(fields.tokens_are_labels for fields in self._known.values())
        return serving and any(np.array_equal(each, batch.labels) for each in jax.tree.leaves(batch.inputs))

    def example(self, item: RawItem) -> Batch:
        return self._fields(item, to_numpy, is_example=True).pick(item, to_numpy)

    def whole_set(self, data: RawItem) -> Batch:
        if self.tables and is_table(data):
            if self.needs_labels:
                return super().whole_set(data)
            inputs = self.tables.inputs_in(data, self.takes_columns)
            return self.batch(data if inputs is None else inputs)
        for key, table in fields_of(data).items():
            if is_table(table):
                columns = list(table.columns)
                if (earlier := self._columns.setdefault(key, columns)) != columns and set(earlier) == set(columns):
                    self.warn_once(
                        "Two tables have the same columns in another order, and columns go by position. Put them in "
                        "one order, as in test = test[train.columns]."
                    )
        return self.batch(data)

    def takes_columns(self, count: int) -> bool:
        fields = Fields(dict.fromkeys(self.call.inputs[:1], ()))
        return any(self._merit(fields, np.zeros((2, count), dtype), to_numpy, False) for dtype in ("f4", "i4"))

    def on_device(self, batch: PyTree) -> Batch:
        """For a batch inside a step, whose arrays are traced."""
        return self._read(batch, _on_device)

    def prefers_whole_set(self, pair: tuple[RawItem, RawItem]) -> bool:
        if len(self.call.required) > 1:
            return len(jax.tree.leaves(to_numpy(pair[0]))) == len(self.call.required)
        batch = Batch(dict.fromkeys(self.call.inputs[:1], to_numpy(pair[0])), to_numpy(pair[1]))
        outputs = self._outputs(types_of(batch))
        if outputs is None or not _has_rows(outputs, batch):
            return False
        if by_path(outputs).keys() != by_path(batch.labels).keys():
            self.warn_of_two_batches()
            return False
        self.warn_once(
            "A tuple of two similar items is read as the whole set's (inputs, labels), since the model's outputs match "
            "the second. To confirm that, pass batch_size=. If it is two batches, pass them as a list."
        )
        return True

    def prefers_examples(self, item: RawItem) -> bool:
        fields = Fields(dict.fromkeys(self.call.inputs[:1], ()))
        return self._merit(fields, item, to_numpy, False) < 2 == self._merit(fields, item, to_numpy, True)

    def _read(self, item: RawItem, convert: Callable[[RawItem], PyTree]) -> Batch:
        return self._fields(item, convert, is_example=False).pick(item, convert)

    def _fields(self, item: RawItem, convert: Callable[[RawItem], PyTree], *, is_example: bool) -> Fields:
        structure = (is_example, *_outline(item))
        if (fields := self._known.get(structure)) is None:
            stacked = frozenset() if is_example or convert is _on_device else frozenset(listed_fields(item))
            readings = list(self._readings(item, stacked))
            if len(readings) > 1:
                readings.sort(key=lambda fields: -self._merit(fields, item, convert, is_example))
            fields = self._known[structure] = readings[0]
            self._report_unused(fields, item)
        return fields

    def _readings(self, item: RawItem, stacked: frozenset[Hashable]) -> Iterator[Fields]:
        """The ways to read an item that give `__call__` all it needs: at least one, and the plainest first."""
        found: list[Fields] = []
        if not self._may_have_labels:
            found += map(Fields, self._spread(item, (), False))
        elif isinstance(item, Mapping):
            found += self._dict_readings(item, stacked)
        elif self._is_text and not (_is_several(item) and len(item) >= 2):
            place = (0,) * _is_several(item)
            found.append(Fields(dict.fromkeys(self.call.inputs[:1], place), place, tokens_are_labels=True))
        elif self.needs_labels and not (isinstance(item, tuple | list) and len(item) >= 2):
            raise TypeError(
                f"A batch must be (inputs, labels) or a dict of them, got {brief(item)}. Give arrays of inputs and "
                "labels as one data set, as in fit(model, (x, y)). For data without labels, pass "
                "train_step=gradient_step(objective)."
            )
        elif self.needs_labels or _is_several(item):
            key = self._label_key(item) if self.needs_labels else 1
            labels, others = (key,) if self.needs_labels else None, [i for i in range(len(item)) if i != key]
            if self.task and self.task.labels is not None and 1 < len(others) <= len(self.call.inputs):
                found.append(Fields({name: (i,) for name, i in zip(self.call.inputs, others, strict=False)}, labels))
            for inputs in self._spread(item[others[0]], (others[0],), others[0] in stacked):
                found.append(Fields(inputs, labels, None, stacked))
        if self._may_have_labels and not self.needs_labels and not (isinstance(item, tuple | list) and len(item) == 1):
            found += (Fields(inputs) for inputs in self._spread(item, (), isinstance(item, Mapping)))
        if not (whole := [fields for fields in found if set(self.call.required) <= fields.inputs.keys()]):
            raise self._cannot_call(item, found)
        yield from whole

    @property
    def _is_text(self) -> bool:
        return self.needs_labels and self.task is not None and self.task.kind == "next_token"

    def _label_key(self, item: RawItem) -> Hashable | None:
        """None for a text that has no labels."""
        declared, fields = self.task and self.task.labels, item
        if isinstance(item, Mapping) and declared is None:
            named = keys_named(item, LABEL_NAMES)
            fields = {key: value for key, value in item.items() if named == [key] or _is_numeric(value)}
            if self._is_text and not named:  # other fields are labels only as a pretrained model's job has had them
                shape = np.shape(item.get(TOKENS, 0)) if is_usual(self.task) else None
                like = {k: v for k, v in fields.items() if "mask" not in str(k) and np.shape(v) == shape}
                return label_key(like, None, self.call.inputs, by_exclusion=True)
        if (key := label_key(fields, declared, self.call.inputs, by_exclusion=True)) is None:
            raise _cannot_tell(item) if declared is None else missing_labels(declared, item)
        return key

    def _dict_readings(self, item: Mapping[Hashable, RawItem], stacked: frozenset[Hashable]) -> Iterator[Fields]:
        weights = _numeric_if_several(item, keys_named(item, _WEIGHT_NAMES))
        if not self.needs_labels:
            labels = _numeric_if_several(item, keys_named(item, LABEL_NAMES))
            labels = [key for key in labels if key not in self.call.inputs or len(labels) == 1]
            yield from (Fields(inputs, stacked=stacked) for inputs in self._by_name(item, (), labels, weights, stacked))
            return
        key, mask = self._label_key(item), [MASK] * (self._is_text and MASK in item and MASK not in self.call.inputs)
        serve = key is None or (self._is_text and key == TOKENS)
        answers = [name for name in keys_named(item, ANSWER_MASKS) if TOKENS in item and name not in self.call.inputs]
        answers = [name for name in answers if serve or np.ndim(item[name]) == np.ndim(item[key])]
        for inputs in self._by_name(item, (), [] if serve else [key], [*weights, *mask, *answers], stacked):
            yield Fields(
                inputs=inputs,
                labels=inputs.get(TOKENS, inputs.get(next(iter(self.call.inputs), ""))) if serve else (key,),
                weights=tuple(weights[:1]) or None,
                stacked=stacked,
                mask=tuple(mask) or None,
                tokens_are_labels=serve,
                answers=tuple((name,) for name in answers),
            )

    def _by_name(
        self,
        item: Mapping[Hashable, RawItem],
        place: Place,
        labels: list[Hashable],
        weights: list[Hashable],
        stacked: frozenset[Hashable],
    ) -> Iterator[dict[str, Place]]:
        """The fields that `__call__` names, and for its first argument the one field that can be the input."""
        call, first = self.call, self.call.inputs[:1]
        offered = [key for key in item if key not in labels or key in call.required[1:]]
        if not first and call.takes_any_name:
            yield {str(key): (*place, key) for key in offered if key not in weights and _is_numeric(item[key])}
            return
        named = {name: name for name in call.inputs if name in offered and _is_numeric_or_needed(item, name, call)}
        if first and first[0] not in named and (first[0] in call.required or not named):
            free = [key for key in offered if key not in (*named, *labels, *weights)]
            usual = _numeric_if_several(item, [key for key in free if str(key).lower() in INPUT_NAMES])
            chosen = usual or [key for key in free if _is_numeric(item[key])]
            chosen = chosen or [key for key in named if key.lower() in INPUT_NAMES and key not in call.required]
            if len(chosen) != 1 or not (usual or labels or named):
                return
            named = {first[0]: chosen[0], **{name: key for name, key in named.items() if key != chosen[0]}}  # type: ignore[dict-item]
        places: dict[str, Place] = {name: (*place, key) for name, key in named.items()}
        if place or not first or first[0] not in named:
            yield places
            return
        key = named[first[0]]
        for inputs in self._spread(item[key], (key,), key in stacked):
            yield places | inputs

    def _spread(self, value: RawItem, place: Place, as_it_is: bool) -> Iterator[dict[str, Place]]:
        """The ways to pass the inputs: first as one argument, and then as several."""
        yield dict.fromkeys(self.call.inputs[:1], place)
        if isinstance(value, Mapping) and not as_it_is:
            yield from self._by_name(value, place, [], [], frozenset())
        elif _is_several(value) and not as_it_is and 1 < len(value) <= len(self.call.inputs):
            yield {name: (*place, i) for i, name in enumerate(self.call.inputs[: len(value)])}

    def _merit(self, fields: Fields, item: RawItem, convert: Callable[[RawItem], PyTree], is_example: bool) -> int:
        """2 if the model gives a row for each example, 1 if it runs at all, and 0 if it does not."""
        try:
            batch = types_of(fields.pick(item, convert))
        except TypeError:
            return 0
        if is_example:
            batch = jax.tree.map(lambda x: x.update(shape=(3, *x.shape)), batch)
        return 0 if (outputs := self._outputs(batch)) is None else 1 + _has_rows(outputs, batch)

    def _outputs(self, batch: Batch) -> PyTree:
        def forward(model: nnx.Module, inputs: dict[str, PyTree]) -> PyTree:
            return self.call(model, inputs, jax.random.key(0), training=False)

        try:
            with self._on_mesh():
                return eval_graph(self._model).trace(forward, batch.inputs)[1]
        except Exception:  # a model can fail in any way on inputs that are not meant for it
            return None

    def _report_unused(self, fields: Fields, item: RawItem) -> None:
        unused = list(fields.unused(item))
        if is_packed(item):
            if (SEGMENTS,) in unused:
                raise TypeError(
                    f"The rows are packed, and {self.call.model_name}.__call__ has no argument {SEGMENTS!r}, so its "
                    "examples would see each other. Take that argument and hand it to nnxfit.models.attention, or use "
                    "Batches(..., pad=True)."
                )
            unused = [place for place in unused if place not in ((POSITIONS,), (MASK,))]  # the segments say as much
        if not self.needs_labels:
            unused = [place for place in unused if str(place[0]).lower() not in LABEL_NAMES | _WEIGHT_NAMES]
            may_be_an_input = len(fields.inputs) == 1 and set(self.call.inputs[1:2]) & set(self.call.none_by_default)
            if (1,) in unused and not may_be_an_input:
                unused.remove((1,))  # the labels
        if names := [name for name in map(source_of, unused) if name not in self.ignored]:
            self.ignored += names
            found = f"The field {names[0]} is" if len(names) == 1 else f"The fields {some(names, 8)} are"
            weights = " To weight the loss with one, name it 'sample_weight'." if self.needs_labels else ""
            self.warn_once(
                f"{found} ignored. To pass a field to the model, give it the name of an argument of "
                f"{self.call.model_name}.__call__ in a dict.{weights} Leave out what is not needed."
            )

    def _cannot_call(self, item: RawItem, found: list[Fields]) -> Exception:
        call = self.call
        if not found:
            return _cannot_tell(item)
        missing = [name for name in call.required if name not in max((f.inputs for f in found), key=len)]
        batch = f"(({', '.join(call.required)}), labels)"
        return TypeError(
            f"{call.model_name}.__call__ needs {some(map(repr, missing))}, and the batch has nothing for it. Give "
            f"{batch}, or a dict with those names. nnxfit itself fills in only rngs and mode flags such as train."
        )


class InputsReader(BatchReader):
    """Leaves the labels and the weights out of each item, for a function of the user's. The rest is one input."""

    def __init__(self, model: nnx.Module, task: Task) -> None:
        super().__init__(task, tables=Tables(task.labels, columns_of(model)))
        self._reader = CallReader(model, needs_labels=False) if callable(model) else None
        self._call = self._reader.call if self._reader else None

    def whole_set(self, data: RawItem) -> Batch:
        if self.tables and is_table(data):
            inputs = self.tables.inputs_in(data, self._reader.takes_columns if self._reader else None)
            return self.batch(data if inputs is None else inputs)
        return super().whole_set(data)

    def _read(self, item: RawItem, convert: Callable[[RawItem], PyTree]) -> Batch:
        if isinstance(item, Batch):
            return item
        inputs = super()._read(item, convert)
        if isinstance(inputs, Mapping):
            names = LABEL_NAMES - set(self._call.required if self._call else ()) | _WEIGHT_NAMES
            left_out = [*keys_named(inputs, names), self.task and self.task.labels]
            inputs = {key: value for key, value in inputs.items() if key not in left_out}
            inputs = next(iter(inputs.values())) if len(inputs) == 1 else inputs
        elif isinstance(inputs, tuple) and len(inputs) <= 2 and not (self._call and len(self._call.required) > 1):
            if len(inputs) == 2 and self._call and len(self._call.inputs) > 1:
                self.warn_once(
                    "fn gets the first of each pair, and the second is taken for labels. For both, use a dict."
                )
            inputs = inputs[0]
        return Batch({"inputs": inputs})


def source_of(place: Place) -> str:
    """A field as the banner and warnings name it."""
    if place and all(isinstance(key, str) for key in place):
        return "/".join(map(str, place))
    return "batch" + "".join(f"[{key!r}]" for key in place)


def _outline(item: RawItem) -> tuple[Hashable, ...]:
    """What decides how an item is read: its keys or its length, and the keys of inputs that are a dict."""
    if isinstance(item, tuple | list):
        return (len(item), *item[0]) if item and isinstance(item[0], Mapping) else (len(item),)
    return tuple(item) if isinstance(item, Mapping) else ()


def missing_labels(declared: Hashable, item: RawItem) -> ValueError:
    fields = some(map(repr, fields_of(item)), 12) or "(none)"
    return ValueError(f"The task takes its labels from {declared!r}, and a batch has only the fields {fields}.")


def _cannot_tell(item: RawItem) -> ValueError:
    return ValueError(
        f"Cannot tell the input and the label among the fields {some(map(repr, item), 12)}. Name the label 'label' or "
        "'y', and each input as __call__ names it. Or pass task=Task(..., labels=), or give (inputs, labels) pairs."
    )


def _on_device(value: PyTree) -> PyTree:
    return jax.tree.map(jax.numpy.asarray, value, is_leaf=lambda node: isinstance(node, list) and is_column(node))


def _has_rows(outputs: PyTree, batch: Batch) -> bool:
    return bool(lengths(batch)) and count_examples(batch) in lengths(outputs)


def _is_several(value: RawItem) -> bool:
    return isinstance(value, tuple) or (isinstance(value, list) and not is_column(value))


def _is_numeric(value: RawItem) -> bool:
    try:
        return any(isinstance(leaf, jax.Array) for leaf in _leaves(value)) or has_arrays(to_numpy(value))
    except NotConverted:
        return True


def _leaves(value: RawItem) -> list[RawItem]:
    return [] if isinstance(value, list) and is_column(value) else jax.tree.leaves(value)


def _is_numeric_or_needed(item: Mapping[Hashable, RawItem], name: str, call: Call) -> bool:
    return name in call.required or _is_numeric(item[name])


def _numeric_if_several(item: Mapping[Hashable, RawItem], keys: list[Hashable]) -> list[Hashable]:
    return keys if len(keys) < 2 else [key for key in keys if _is_numeric(item[key])]
