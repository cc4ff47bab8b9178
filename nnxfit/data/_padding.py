"""Padding examples of different lengths to one of a few shapes."""

import array
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from nnxfit._base import checks, cluster
from nnxfit._base.graph import KeyPath, by_path, name_of, path_of
from nnxfit._base.text import some
from nnxfit._types import PyTree, RawItem
from nnxfit.data._fields import Batch, label_key, map_columns
from nnxfit.data._reader import BatchReader, to_numpy

Pad = bool | Mapping[Hashable, float]

_LABEL_PADDING = -100
_MOST_BUCKETS = 7  # the short last batch makes one more shape
_LEAST_GROWTH = 4 / 3  # the least growth between buckets. A smaller one would not repay its compilation.
_NOTHING = np.zeros(0)


@dataclass(frozen=True)
class _Field:
    dtype: np.dtype
    axes: slice  # its columns in the table of lengths
    only_ones: bool  # as a mask is, before it is padded


@dataclass(frozen=True)
class Padding:
    """What a data set's examples are padded with, and to which lengths.

    Attributes:
        lengths: a row for each example, and a column for each axis of each field.
        buckets: rows like those, in rising order. The last holds the longest example.
        chosen: the user's pad values, by the name of the field.
    """

    structure: jax.tree_util.PyTreeDef
    fields: dict[KeyPath, _Field]
    lengths: np.ndarray
    buckets: np.ndarray
    varies: np.ndarray  # for each column
    chosen: dict[str, float]
    labels: frozenset[KeyPath]

    @staticmethod
    def of(examples: Iterable[RawItem], pad: Pad, batch_size: int) -> "Padding":
        """Reads every example once."""
        structure, fields, lengths = _measure(examples)
        return Padding(
            structure=structure,
            fields=fields,
            lengths=lengths,
            buckets=_buckets(lengths, batch_size),
            varies=np.ptp(lengths, axis=0) > 0,
            chosen=_chosen(pad, fields),
            labels=_label_paths(structure, fields, None),
        )

    def for_reader(self, reader: BatchReader, batch_size: int, *, one_shape: bool) -> "Padding":
        """A copy that knows which fields are the reader's labels. Warns of padding that looks like real data."""
        rows = {path: np.ones((2, *self.buckets[0, f.axes]), f.dtype) for path, f in self.fields.items()}
        batch = reader.batch(self._tree(rows))

        def within(part: PyTree) -> list[KeyPath]:
            return [path for path, field in rows.items() if any(field is leaf for leaf in jax.tree.leaves(part))]

        buckets = self.buckets[-1:] if one_shape else _buckets(self.lengths, batch_size)
        labels = _label_paths(self.structure, self.fields, reader.task and reader.task.labels)
        labels = frozenset(within(batch.labels)) if isinstance(batch, Batch) else labels
        padding = replace(self, buckets=buckets, labels=labels)
        padded = [path for path in self._padded() if name_of(path) not in self.chosen and path not in labels]
        if not isinstance(batch, Batch) and _places(self.structure) > 2 and padded and not (self.chosen or labels):
            reader.warn_once(
                "The examples are tuples, so nnxfit cannot tell which field has the labels, and pads all with 0. Name "
                f"the labels' position, as in pad={{{len(batch) - 1}: -100}}."
            )
        given = within(batch.inputs) if isinstance(batch, Batch) else list(self.fields)
        if (padded := [path for path in padded if path in given]) and not any(map(self._is_mask, given)):
            reader.warn_once(
                f"{_name(padded[0])} is padded with 0 and no mask reaches the model, so its outputs may depend on the "
                "padding. Give the examples a field that __call__ names, such as attention_mask. If the model needs "
                f"none, name the pad value: pad={{{_key(padded[0])!r}: 0}}."
            )
        return padding

    def shared(self) -> "Padding":
        """One shape for all processes, where their examples differ in length."""
        ends = cluster.gather([self.lengths.min(0).tolist(), self.buckets[-1].tolist()])
        cluster.require_equal({"the axes of the examples' fields": len(self.varies)})
        shortest, longest = np.min(ends, axis=(0, 1)), np.max(ends, axis=(0, 1))
        return replace(self, buckets=longest[None], varies=shortest < longest)

    def values(self) -> set[float]:
        """What the fields are padded with."""
        return set(map(self._value, self._padded()))

    @property
    def pads_labels(self) -> bool:
        return any(path in self.labels and self._value(path) == _LABEL_PADDING for path in self._padded())

    def describe(self) -> str:
        """A line of the banner."""
        if not self.varies.any():
            return "none, since all examples have one shape"
        lengths = ", ".join(map(str, dict.fromkeys(self.buckets[:, self.varies.argmax()].tolist())))
        return f"to length {lengths}; " + some((f"{_name(p)} with {self._value(p):g}" for p in self._padded()), 8)

    def stack(self, examples: list[PyTree], *, is_short: bool) -> PyTree:
        """Converted examples in the smallest bucket that holds them. A short batch has one shape, the largest."""
        found = [by_path(example) for example in examples]
        columns = {path: [_field(each, path, field) for each in found] for path, field in self.fields.items()}
        needed = [max(axis) for rows in columns.values() for axis in zip(*(row.shape for row in rows), strict=True)]
        fitting = (bucket for bucket in self.buckets[-1 if is_short else 0 :] if (bucket >= needed).all())
        # An example that is augmented at random may be longer than it was when it was measured.
        bucket = next(fitting, np.maximum(self.buckets[-1], needed))
        return self._tree({path: self._filled(path, rows, bucket) for path, rows in columns.items()})

    def _filled(self, path: KeyPath, rows: list[np.ndarray], bucket: np.ndarray) -> np.ndarray:
        field, value = self.fields[path], self._value(path)
        shape, dtype = tuple(bucket[field.axes]), field.dtype
        if self.varies[field.axes].any() or any(row.shape != shape for row in rows):
            dtype = holding(dtype, value)
        batch = np.full((len(rows), *shape), np.asarray(value).astype(dtype))
        for i, row in enumerate(rows):
            batch[i : i + 1][:, *(slice(size) for size in row.shape)] = row
        return batch

    def _value(self, path: KeyPath) -> float:
        return self.chosen.get(name_of(path), _LABEL_PADDING if path in self.labels else 0)

    def _padded(self) -> list[KeyPath]:
        return [path for path, field in self.fields.items() if self.varies[field.axes].any()]

    def _is_mask(self, path: KeyPath) -> bool:
        name, field = name_of(path).lower(), self.fields[path]
        return (
            "mask" in name or "length" in name or (path in self._padded() and (field.only_ones or field.dtype == bool))
        )

    def _tree(self, leaves: Mapping[KeyPath, object]) -> PyTree:
        return jax.tree.unflatten(self.structure, leaves.values())


def _label_paths(
    structure: PyTreeDef, fields: Mapping[KeyPath, _Field], declared: Hashable | None
) -> frozenset[KeyPath]:
    """In a tuple, only the second of a pair is taken for the labels, and not if it holds only 1s, as a mask does."""
    key = label_key(jax.tree.unflatten(structure, fields.values()), declared)
    paths = [path for path in fields if key is not None and path[:1] == (str(key),)]
    if declared is None and (places := _places(structure)):
        return frozenset(path for path in paths if places == 2 and not fields[path].only_ones)
    return frozenset(paths)


def check(pad: Pad) -> None:
    values = pad.values() if isinstance(pad, Mapping) else ()
    if not isinstance(pad, bool | Mapping) or not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(
            "pad must be True, False, or a dict with a number for some fields, as in pad={'input_ids': 1}, "
            f"got {checks.brief(pad)}."
        )


def convert(example: RawItem) -> PyTree:
    """`to_numpy`, except that an empty list, such as the tokens of an empty text, stays a field."""
    return to_numpy(map_columns(lambda value: _NOTHING if isinstance(value, list) and not value else value, example))


def _places(structure: jax.tree_util.PyTreeDef) -> int:
    """The length of examples that are plain tuples, and 0 for others."""
    return len(structure.children()) if (structure.node_data() or [None])[0] is tuple else 0


def _measure(examples: Iterable[RawItem]) -> tuple[jax.tree_util.PyTreeDef, dict[KeyPath, _Field], np.ndarray]:
    fields: dict[KeyPath, _Field] = {}
    shapes: dict[KeyPath, array.array[int]] = {}
    seen: dict[KeyPath, int] = {}
    fullest, count = None, 0
    for count, example in enumerate(map(convert, examples), start=1):
        for path, leaf in by_path(example).items():
            seen[path] = seen.get(path, 0) + 1
            if not leaf.size:
                continue
            if path not in fields:
                fields[path] = _Field(dtype=leaf.dtype, axes=slice(0, leaf.ndim), only_ones=True)
                shapes[path] = array.array("q")
                fullest = example
            field = fields[path]
            if leaf.ndim != field.axes.stop:
                raise ValueError(
                    f"{_name(path)} has {field.axes.stop} axes in one example and the shape {leaf.shape} in example "
                    f"{count - 1}. Padding cannot add an axis: give all one rank, and all images one mode."
                )
            if leaf.dtype != field.dtype or (field.only_ones and not (leaf == 1).all()):
                only_ones = field.only_ones and bool((leaf == 1).all())
                fields[path] = replace(field, dtype=np.result_type(field.dtype, leaf.dtype), only_ones=only_ones)
            shapes[path].extend((count - 1, *leaf.shape))
    if not fields:
        raise ValueError("The examples have no numeric field to pad. Tokenise text first.")
    if missing := [_name(path) for path in fields if seen[path] < count]:
        raise ValueError(
            f"Only some examples have numbers in {some(missing)}. Give every example the same fields, each an array "
            "or a list of numbers with no None in it, or remove that field."
        )
    # A list that never holds a number, such as one of words, is no field.
    tree = to_numpy(jax.tree.map_with_path(lambda keys, leaf: leaf if path_of(keys) in fields else None, fullest))
    lengths, at, placed = np.zeros((count, sum(f.axes.stop for f in fields.values())), np.int32), 0, {}
    for path in by_path(tree):
        rank = fields[path].axes.stop
        rows, axes = np.reshape(shapes[path], (-1, 1 + rank)), slice(at, at + rank)
        lengths[:, axes][:, 1:] = rows[0, 2:]  # an empty example is short on its first axis alone
        lengths[rows[:, 0], axes] = rows[:, 1:]
        placed[path], at = replace(fields[path], axes=axes), at + rank
    return jax.tree.structure(tree), placed, lengths


def _buckets(lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """The lengths to pad to. They grow by a constant factor, up to the longest example.

    The first is a length that the longest example of nearly every batch reaches.
    Each is taken from real examples, so fields whose lengths depend on each other still fit together.
    """
    longest = np.maximum(lengths.max(0), 1)
    least = np.maximum(np.quantile(lengths, 0.05 ** (1 / batch_size), axis=0, method="higher"), np.minimum(longest, 8))
    count = min(1 + int(math.log((longest / least).max(initial=1), _LEAST_GROWTH)), _MOST_BUCKETS)
    limits = [longest * (least / longest) ** ((count - i) / count) for i in range(1, count)]
    fitting = [lengths[(lengths <= limit).all(1)] for limit in limits]
    buckets = [np.maximum(each.max(0), 1) for each in fitting if len(each)]
    return np.array(list(dict.fromkeys(map(tuple, [*buckets, longest]))), np.int32)


def _chosen(pad: Pad, fields: Mapping[KeyPath, _Field]) -> dict[str, float]:
    chosen = {str(key): value for key, value in pad.items()} if isinstance(pad, Mapping) else {}
    if () in fields and len(chosen) == 1:  # an example that is one array has no name for it
        return {"": next(iter(chosen.values()))}
    if unknown := [repr(name) for name in chosen if name not in map(name_of, fields)]:
        raise ValueError(f"pad names {some(unknown)}, but the fields are {some((repr(_key(p)) for p in fields), 12)}.")
    return chosen


def _field(example: Mapping[KeyPath, np.ndarray], path: KeyPath, field: _Field) -> np.ndarray:
    rank = field.axes.stop - field.axes.start
    if (leaf := example.get(path)) is None or (leaf.size and leaf.ndim != rank):
        raise ValueError(f"{_name(path)} must have {rank} axes in every example, each time that it is read.")
    return leaf if leaf.size else np.zeros((0,) * rank, field.dtype)


def holding(dtype: np.dtype, value: float) -> np.dtype:
    """The field's own type if the pad value fits in it."""
    if dtype.kind not in "biu":
        return dtype
    if not float(value).is_integer():
        return np.dtype(np.float32)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype if low <= value <= high else np.dtype(np.int64)


def _key(path: KeyPath) -> Hashable:
    name = name_of(path) or "0"
    return int(name) if name.isdecimal() else name


def _name(path: KeyPath) -> str:
    return f"field {key}" if isinstance(key := _key(path), int) else str(key)
