"""The fields of a batch: their names, their shapes, and how many examples they hold."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from nnxfit._base.graph import by_path, name_of
from nnxfit._base.text import some
from nnxfit._types import PyTree, RawItem, Shape

INPUT_NAMES = frozenset(
    {"image", "images", "img", "pixel_values", "x", "input", "inputs", "input_ids", "features", "data"}
)
LABEL_NAMES = frozenset({"label", "labels", "y", "target", "targets", "class"})
WEIGHTS, TOKENS, MASK = "sample_weight", "input_ids", "attention_mask"
SEGMENTS, POSITIONS = "segments", "position_ids"  # which packing adds
ANSWER_MASKS = frozenset({"completion_mask", "assistant_masks"})  # TRL's marks of the tokens that have a label
_NEVER_LABELS = frozenset({WEIGHTS, MASK, "token_type_ids", POSITIONS})


class Batch(NamedTuple):
    """A batch as the default steps take it."""

    inputs: dict[str, PyTree]  # by the name of the argument of `__call__` that gets it
    labels: PyTree = None
    weights: PyTree = None
    mask: PyTree = None  # a language model's attention mask, if the model itself does not take it


class BatchSpec(NamedTuple):
    """All that a compiled step knows of a batch."""

    treedef: jax.tree_util.PyTreeDef
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...]
    size: int
    shares: tuple[int, ...] = ()  # each process's rows, where each reads its own

    @property
    def batched(self) -> list[bool]:
        """Which fields have a row for each example."""
        return [shape[:1] == (self.size,) for shape in self.shapes]

    @property
    def nbytes(self) -> int:
        return sum(int(np.prod(s)) * d.itemsize for s, d in zip(self.shapes, self.dtypes, strict=True))

    def resized(self, size: int, shares: tuple[int, ...] = ()) -> "BatchSpec":
        shapes = tuple((size, *s[1:]) if b else s for s, b in zip(self.shapes, self.batched, strict=True))
        return self._replace(shapes=shapes, size=size, shares=shares)

    def types(self) -> PyTree:
        """The batch, with a shape and a dtype in the place of each array."""
        return jax.tree.unflatten(self.treedef, map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))


def spec_of(batch: PyTree) -> BatchSpec:
    leaves, treedef = jax.tree.flatten(batch)
    if not lengths(batch):
        raise ValueError(
            "A batch needs numeric arrays whose first axis is the examples, and this item has none. "
            "If the items are single examples, pass batch_size=."
        )
    dtypes = tuple(np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))) for leaf in leaves)
    return BatchSpec(
        treedef=treedef, shapes=tuple(leaf.shape for leaf in leaves), dtypes=dtypes, size=count_examples(batch)
    )


def lengths(batch: PyTree) -> Counter[int]:
    """How many fields have each length."""
    return Counter(leaf.shape[0] for leaf in jax.tree.leaves(batch) if leaf.ndim)


def count_examples(batch: PyTree) -> int:
    """The length of the labels, or else of the inputs, or else of most fields."""
    found = lengths(batch)
    for field in _labels_and_inputs(batch) if len(found) > 1 else ():
        if lengths(field):
            return count_examples(field)
    return found.most_common(1)[0][0]


def count_is_a_guess(batch: PyTree) -> bool:
    """Whether the fields that could count a batch disagree, and no name says which does."""
    if isinstance(batch, Mapping):
        return len(lengths(batch)) > 1 and not _labels_and_inputs(batch)
    return not isinstance(batch, Batch) and len(lengths(_labels_and_inputs(batch))) > 1


def label_key(
    fields: PyTree, declared: Hashable | None = None, inputs: Collection[Hashable] = (), *, by_exclusion: bool = False
) -> Hashable | None:
    """Which field of a batch or an example holds the labels, if that is clear.

    It is the declared one, or the second of a tuple, or the one with a label's name. With `by_exclusion` it may also be
    the only field that is not an input. `inputs` are the names of the model's arguments.
    """
    if isinstance(fields, tuple | list):
        key = 1 if declared is None else declared
        return key if isinstance(key, int) and 0 <= key < len(fields) else None
    if not isinstance(fields, Mapping):
        return None
    if declared is not None:
        return declared if declared in fields else None
    keys = keys_named(fields, LABEL_NAMES)
    if len(keys) > 1:
        keys = [key for key in keys if key not in inputs]
    elif not keys and by_exclusion:
        given = [key for key in fields if key in inputs or str(key).lower() in INPUT_NAMES]
        keys = [key for key in fields if given and key not in given and str(key).lower() not in _NEVER_LABELS]
    return keys[0] if len(keys) == 1 else None


def is_packed(batch: object) -> bool:
    """Whether it has the fields that `Batches(pack=)` adds."""
    return isinstance(batch, Mapping) and batch.keys() >= {SEGMENTS, POSITIONS, MASK}


def keys_named(batch: Mapping[Hashable, object], names: frozenset[str]) -> list[Hashable]:
    return [key for key in batch if str(key).lower() in names]


def common_length(arrays: PyTree) -> int:
    """The number of examples, which every array must have."""
    found = {name_of(path): len(leaf) if leaf.ndim else None for path, leaf in by_path(arrays).items()}
    if not found:
        raise ValueError("The data has no numeric arrays. Give (inputs, labels) or a dict of arrays.")
    if None in found.values():
        raise ValueError(
            "Expected arrays whose first axis is the examples, and got a single number. If the items of "
            "the data are single examples, pass batch_size=."
        )
    if len(set(found.values())) > 1:
        listed = some((f"field {name} has {length}" for name, length in found.items()), 8)
        raise ValueError(
            f"The arrays must have equal length, with one row for each example, but {listed}. If the items of the data "
            "are single examples, pass batch_size=."
        )
    return next(iter(found.values())) or 0


def stack(examples: list[PyTree]) -> PyTree:
    try:
        return jax.tree.map(lambda *fields: np.stack(fields), *examples)
    except ValueError as error:
        shapes = dict.fromkeys(str([leaf.shape for leaf in jax.tree.leaves(example)]) for example in examples)
        raise ValueError(
            f"Cannot stack the examples into a batch: their fields have the shapes {some(shapes, 2, ' and ')}. With "
            "batch_size=, items are single examples of one shape. Pad them with Batches(data, batch_size, pad=True) or "
            "resize them, and give all images one mode. Or leave batch_size out if they are batches already."
        ) from error


def map_columns(function: Callable[[RawItem], RawItem], fields: PyTree) -> PyTree:
    """Tuples and dicts hold fields, and anything else is a column, lists included."""
    if isinstance(fields, Mapping):
        return {key: map_columns(function, value) for key, value in fields.items()}
    if isinstance(fields, tuple):
        parts = [map_columns(function, value) for value in fields]
        return type(fields)(*parts) if hasattr(fields, "_fields") else tuple(parts)
    return None if fields is None else function(fields)


def _labels_and_inputs(batch: PyTree) -> list[PyTree]:
    inputs = keys_named(batch, INPUT_NAMES) if isinstance(batch, Mapping) else [0] if isinstance(batch, tuple) else []
    return [batch[key] for key in (label_key(batch), *inputs) if key is not None]
