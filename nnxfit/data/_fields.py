"""One batch, from whatever a loader yields to a pytree of NumPy arrays."""

import numbers
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from nnxfit._base.checks import brief
from nnxfit._base.graph import by_path, name_of
from nnxfit._base.text import some

INPUT_NAMES = frozenset(
    {"image", "images", "img", "pixel_values", "x", "input", "inputs", "input_ids", "features", "data"}
)
LABEL_NAMES = frozenset({"label", "labels", "y", "target", "targets", "class"})


class BatchSpec(NamedTuple):
    """All that a compiled step knows of a batch."""

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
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


def spec_of(batch: Any) -> BatchSpec:
    leaves, treedef = jax.tree.flatten(batch)
    lengths = Counter(leaf.shape[0] for leaf in leaves if leaf.ndim)
    if not lengths:
        raise ValueError(
            "A batch needs numeric arrays whose first axis is the examples, and this item has none. "
            "If the items are single examples, pass batch_size=."
        )
    dtypes = tuple(np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))) for leaf in leaves)
    return BatchSpec(treedef, tuple(leaf.shape for leaf in leaves), dtypes, lengths.most_common(1)[0][0])


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def to_numpy(value: Any) -> Any:
    """The numeric fields as NumPy arrays. Others leave a dict, and become None in a tuple."""
    if isinstance(value, np.ndarray):
        numeric = value.dtype.kind in "biufc" or jax.dtypes.issubdtype(value.dtype, np.number)
        return value if numeric else None
    if isinstance(value, tuple):
        fields = [to_numpy(item) for item in value]
        return type(value)(*fields) if hasattr(value, "_fields") else tuple(fields)
    if isinstance(value, Mapping):
        return {key: field for key, item in value.items() if _has_arrays(field := to_numpy(item))}
    if isinstance(value, list):
        return to_numpy(np.asarray(value) if _is_numbers(value) else tuple(value))
    if hasattr(value, "detach"):  # a PyTorch tensor, which may need gradients or be in bfloat16
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if isinstance(value, numbers.Number) or hasattr(value, "__array__"):
        return to_numpy(np.asarray(value))
    return None if jax.tree_util.all_leaves([value]) else jax.tree.map(to_numpy, value)


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    """The two fields that a supervised step needs."""
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return batch[0], batch[1]
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"A batch must be (inputs, labels) or a dict of them, got {brief(batch)}. For data without "
            "labels, pass train_step=gradient_step(objective)."
        )
    inputs, labels = _named(batch, INPUT_NAMES), _named(batch, LABEL_NAMES)
    if len(inputs) + len(labels) == 1 and len(numeric := to_numpy(batch)) == 2:
        other = [key for key in numeric if key not in inputs + labels]
        inputs, labels = inputs or other, labels or other
    if len(inputs) != 1 or len(labels) != 1:
        raise ValueError(
            f"Cannot tell the input and the label among the fields {some(map(repr, batch), 12)}. Name one "
            "'image' or 'x' and one 'label' or 'y', or give (inputs, labels) pairs."
        )
    return batch[inputs[0]], batch[labels[0]]


def labelled(batch: Any) -> tuple[Any, Any]:
    """`(inputs, labels)` in NumPy. Spare fields are never converted."""
    inputs, labels = to_numpy(inputs_and_labels(batch))
    if inputs is None or labels is None:
        raise TypeError(
            f"The {'inputs' if inputs is None else 'labels'} are not numbers. Encode text as integers "
            "first, for instance with np.unique(labels, return_inverse=True)."
        )
    return inputs, labels


def inputs_only(batch: Any) -> Any:
    """A batch's inputs in NumPy, whether or not it has labels."""
    if isinstance(batch, Mapping) and len(inputs := _named(batch, INPUT_NAMES)) == 1:
        return to_numpy(batch[inputs[0]])
    fields = to_numpy(batch)
    return fields[0] if isinstance(fields, tuple) else fields


def common_length(batch: Any) -> int:
    """The number of examples, which every array must have."""
    lengths = {name_of(path): len(leaf) if leaf.ndim else None for path, leaf in by_path(batch).items()}
    if not lengths:
        raise ValueError("The data has no numeric arrays. Give (inputs, labels) or a dict of arrays.")
    if None in lengths.values():
        raise ValueError(
            "Expected arrays whose first axis is the examples, and got a single number. If the items of "
            "the data are single examples, pass batch_size=."
        )
    if len(set(lengths.values())) > 1:
        found = some((f"field {name} has {length}" for name, length in lengths.items()), 8)
        raise ValueError(
            f"The arrays must have equal length, one row an example, but {found}. If the items of the data "
            "are single examples, pass batch_size=."
        )
    return next(iter(lengths.values())) or 0


def stack(examples: list[Any]) -> Any:
    try:
        return jax.tree.map(lambda *fields: np.stack(fields), *examples)
    except ValueError as error:
        raise ValueError(
            f"Cannot stack the examples into a batch ({error}). With batch_size=, items are single examples "
            "of one shape: pad them, or leave batch_size out if they are batches already."
        ) from None


def _named(batch: Mapping[Any, Any], names: frozenset[str]) -> list[Any]:
    keys = [key for key in batch if str(key).lower() in names]
    return keys if len(keys) < 2 else [key for key in keys if _has_arrays(to_numpy(batch[key]))]


def _has_arrays(field: Any) -> bool:
    return isinstance(field, np.ndarray) or bool(jax.tree.leaves(field))


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_numbers, value))
    return isinstance(value, numbers.Number | np.bool_)
