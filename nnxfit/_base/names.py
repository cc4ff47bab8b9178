"""The names of what a model gives and takes: its classes, and the columns of the table that it was trained on."""

import warnings
import weakref
from collections.abc import Sequence

from flax import nnx

from nnxfit._base.text import some
from nnxfit._types import Json, Node

# By the model's id. A new attribute would change its structure, and a model need not be hashable.
_columns: dict[int, list[str]] = {}


class HeadNames:
    """A pretrained model's attribute `class_names`. The head holds them, so a new head has none."""

    def __get__(self, model: Node, owner: type) -> tuple[str, ...] | None:
        return getattr(getattr(model, "head", None), "class_names", None)

    def __set__(self, model: Node, names: Sequence[str] | None) -> None:
        if names is not None and len(names) != outputs_of(model):
            raise ValueError(f"The model has {outputs_of(model) or 'no'} classes, and got {len(names)} names.")
        if model.head is not None:
            model.head.class_names = None if names is None else tuple(names)


def outputs_of(model: Node) -> int | None:
    """The number of a pretrained model's outputs, if it has a head that ends in a linear layer."""
    kernel = getattr(getattr(model.head, "out", model.head), "kernel", None)
    return None if kernel is None else kernel.shape[-1]


def classes_of(model: nnx.Module) -> list[str]:
    return _texts(getattr(model, "class_names", None))


def columns_of(model: nnx.Module) -> list[str]:
    return _columns.get(id(model), [])


def stored(model: nnx.Module) -> dict[str, list[str]]:
    """What a checkpoint says of the names."""
    return {key: names for key, names in {"classes": classes_of(model), "columns": columns_of(model)}.items() if names}


def give_to(model: Node, *, classes: Json = None, columns: Json = None) -> None:
    """A model of the user's gets the classes only if its `class_names` is None."""
    if classes := _texts(classes):
        if any(isinstance(vars(kind).get("class_names"), HeadNames) for kind in type(model).__mro__):
            model.class_names = classes if len(classes) == outputs_of(model) else None
        elif getattr(model, "class_names", ()) is None:
            model.class_names = tuple(classes)
    if columns := _texts(columns):
        if id(model) not in _columns:
            weakref.finalize(model, _columns.pop, id(model), None)
        _columns[id(model)] = columns


def compare_classes(model: nnx.Module, names: Sequence[str], data_name: str, *, trains: bool) -> None:
    own = classes_of(model)
    if not own or not names or own[: len(names)] == list(names):
        return
    found = f"The model's classes are {some(own)}, and {data_name} numbers its own as {some(names)}."
    if set(names) == set(own):
        raise ValueError(
            f"{found} Number them alike, as in image_folder(path, classes=model.class_names). To teach the model the "
            "new order, set model.class_names = None."
        )
    if trains or set(names) <= set(own):
        effect = "The run takes the data's names." if trains else "So its labels do not mean what the outputs do."
        warnings.warn(f"{found} {effect}", stacklevel=1)


def _texts(names: Json) -> list[str]:
    return list(names) if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names) else []
