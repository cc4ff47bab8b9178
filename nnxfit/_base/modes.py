"""Train mode and eval mode, in each of the ways that Flax models switch between them."""

import inspect
from collections.abc import Callable

from flax import nnx

# The value that each flag has in training. In scoring it has the other.
FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False, "use_running_average": False}
_FLAX_FLAGS = ("deterministic", "use_running_average")


def set_mode(model: nnx.Module, *, training: bool) -> None:
    """Calls `train()` or `eval()`, and then the `set_view` of each module that defines its own."""
    if training:
        model.train()
    else:
        model.eval()
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.MultiHeadAttention) and module.decode is None:
            module.decode = False  # Flax refuses to run attention until this is set
        set_view = getattr(module, "set_view", None)
        # Flax's own layers are already set. Setting them again would undo the user's own train() method.
        if set_view is not None and not set_view.__module__.startswith("flax."):
            parameters = inspect.signature(set_view).parameters
            takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
            names = [name for name in FLAGS if name in parameters or (takes_any and name in _FLAX_FLAGS)]
            needed = {n for n, p in parameters.items() if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD}
            if names and needed <= set(names):
                set_view(**{name: FLAGS[name] == training for name in names})


def set_eval_mode_for_now(model: nnx.Module) -> Callable[[], None]:
    """Sets eval mode, and returns a function that brings the earlier mode back."""
    before = [(module, dict(vars(module))) for _, module in nnx.iter_modules(model)]
    set_mode(model, training=False)
    earlier = [
        (module, name, value)
        for module, attributes in before
        for name, value in attributes.items()
        if name in _FLAX_FLAGS or vars(module).get(name) is not value
    ]

    def restore() -> None:
        for module, name, value in earlier:
            setattr(module, name, value)

    return restore
