"""The user's own objective: how it is called, what it does with the model, and scoring by it."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
from flax import nnx

from nnxfit._base.graph import FLAGS, Graph
from nnxfit._compat.classes import around_calls
from nnxfit._steps import classes
from nnxfit._steps.clock import Clock, rngs_from
from nnxfit._steps.readings import explaining_tracers, logits_in, loss_and_metrics, over_batches, scalar_loss, with_loss
from nnxfit._types import Node, PyTree
from nnxfit.data._fields import LABEL_NAMES, count_examples

_OUTPUT_NAMES = frozenset({"logits", "outputs", "output", "predictions", "preds", "pred", "y_pred", "y_hat", "probs"})


class Objective:
    """An objective of `(model, batch)`, which may also take a clock or `rngs`, as one of `(model, batch, clock)`."""

    def __init__(self, function: Callable[..., PyTree], *, training: bool = True) -> None:
        self.function = function
        parameters = parameters_of(function)
        refuse_a_loss("An objective", function, is_suspect=len(parameters) == 2)
        positional = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        others = [name for name in positional if name != "rngs"]
        takes_any = not parameters or any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
        if not takes_any and (len(others) < 2 or LABEL_NAMES.intersection(others[2:3])):
            raise TypeError(
                f"An objective takes (model, batch), and also a clock or rngs if it needs them. This one takes "
                f"{list(parameters)}. Unpack the batch inside it, as in `inputs, labels = batch`."
            )
        # A third argument with a value of its own, such as beta=0.5, is not the clock.
        self._takes_clock = takes_any or any(
            name == "clock" or parameters[name].default is None or parameters[name].default is inspect.Parameter.empty
            for name in others[2:3]
        )
        self._flags = {name: FLAGS[name] == training for name in others[2 + self._takes_clock :] if name in FLAGS}
        # Where rngs comes before the batch, as in some of Flax's tutorials, it goes by position.
        self._rngs_at = positional.index("rngs") if "rngs" in positional[: 2 + self._takes_clock] else None
        self._takes_rngs = "rngs" in parameters

    def __call__(self, model: Node, batch: PyTree, clock: Clock) -> PyTree:
        arguments = [model, batch, clock][: 2 + self._takes_clock]
        named = self._flags | ({"rngs": rngs_from(clock.key)} if self._takes_rngs else {})
        if self._rngs_at is not None:
            arguments.insert(self._rngs_at, named.pop("rngs"))
        with explaining_tracers("The objective, or the model that it calls,"):
            return self.function(*arguments, **named)

    def score(self, model: nnx.Module, batch: PyTree, clock: Clock, labels: Hashable | None) -> dict[str, PyTree]:
        """The objective and its metrics. With the key of the `labels`, also the accuracy of its logits."""
        graph = Graph(model)

        def loss_of(arrays: PyTree, batch: PyTree) -> jax.Array:
            return scalar_loss(loss_and_metrics(self(graph.merge(arrays), batch, clock))[0])

        exact = over_batches(loss_of, graph.arrays, batch, count_examples(batch))
        if labels is None:
            return with_loss(*loss_and_metrics(self(model, batch, clock)), exact)
        result, logits, _ = self.with_logits(model, batch, clock)
        accuracy = classes.accuracy(logits, batch[labels], classes.known_form(logits, batch[labels]))
        return {"accuracy": accuracy} | with_loss(*loss_and_metrics(result), exact)

    def with_logits(self, model: nnx.Module, batch: PyTree, clock: Clock) -> tuple[PyTree, PyTree, list["Noted"]]:
        """Its result, the logits that it returns or else the outputs of its first `model(...)`, and all such calls."""
        with noting_calls(model) as calls:
            result = self(model, batch, clock)
        logits = logits_in(result)
        return result, calls[0].outputs if logits is None and calls else logits, calls


def parameters_of(function: Callable[..., PyTree]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # it has no signature to read
        return {}


def refuse_a_loss(name: str, function: Callable[..., PyTree], *, is_suspect: bool) -> None:
    """For a function that is to get the model and a batch. Only a suspect one is judged by its second argument."""
    first, second, *_ = [*map(str.lower, parameters_of(function)), "", ""]
    if first in _OUTPUT_NAMES or (is_suspect and second in LABEL_NAMES and first not in ("model", "net", "m")):
        raise TypeError(
            f"{name} gets (model, batch), and this function takes ({first}, {second}). A loss of the outputs and the "
            "labels goes in loss_fn=."
        )


class Noted(NamedTuple):
    arguments: tuple[PyTree, ...]
    named: dict[str, PyTree]
    outputs: PyTree


@contextmanager
def noting_calls(model: nnx.Module, first_outputs: PyTree = None) -> Iterator[list[Noted]]:
    """Collects each `model(...)`.

    Args:
        first_outputs: what the first call returns, in the place of its own outputs.
    """
    calls: list[Noted] = []

    def note(own_call: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        outputs = own_call(*args, **kwargs)
        calls.append(Noted(args, kwargs, outputs if calls or first_outputs is None else first_outputs))
        return calls[-1].outputs

    with around_calls(model, note):
        yield calls
