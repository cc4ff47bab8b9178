"""The names of a classifier's outputs, which a model may carry in its attribute `class_names`."""

import warnings
from collections.abc import Sequence

from flax import nnx

from nnxfit._base.text import some


def carried_by(model: nnx.Module) -> list[str]:
    names = getattr(model, "class_names", None)
    return list(names) if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names) else []


def give_to(model: nnx.Module, names: Sequence[str], *, replaces: bool = False) -> None:
    """Only a model that has the attribute gets them."""
    if names and hasattr(model, "class_names") and (replaces or model.class_names is None):
        model.class_names = tuple(names)


def compare(model: nnx.Module, names: Sequence[str], data_name: str, *, trains: bool) -> None:
    own = carried_by(model)
    if not own or not names or own[: len(names)] == list(names):
        return
    if set(names) <= set(own):
        raise ValueError(
            f"The model's classes are {some(own)}, and {data_name} numbers them as {some(names)}. Number them alike, "
            "as in image_folder(path, classes=model.class_names)."
        )
    if trains:
        warnings.warn(
            f"The model calls its classes {some(own)}, and {data_name} calls them {some(names)}. The model keeps its "
            "names. To take the data's, set model.class_names = None first.",
            stacklevel=1,
        )
