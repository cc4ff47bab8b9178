"""What a step needs of a device's memory, for the error that says that there is too little."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax

from nnxfit._base import devices, text
from nnxfit._engine.layout import Layout

_RAN_OUT = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


class Needs(NamedTuple):
    """Bytes on each device. An output that overwrites an input counts only as an input."""

    inputs: int
    scratch: int
    outputs: int

    @staticmethod
    def of(program: jax.stages.Compiled) -> "Needs | None":
        if (found := program.memory_analysis()) is None:
            return None
        outputs = found.output_size_in_bytes - found.alias_size_in_bytes
        return Needs(inputs=found.argument_size_in_bytes, scratch=found.temp_size_in_bytes, outputs=outputs)


class Demand(NamedTuple):
    """A step on the largest batch so far. `needs` is None where there is no compiled program to ask."""

    examples: int
    state: list[jax.ShapeDtypeStruct]
    layout: Layout
    needs: Needs | None

    def describe(self, step: str) -> str:
        start = f"The {step} step, on a batch of {text.counted(self.examples, 'example')}, needs"
        state = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in self.state)
        if self.needs is None:
            return f"{start} {text.size(state)} on each device for its state, and scratch memory of unknown size."
        inputs, scratch, outputs = map(text.size, self.needs)
        return (
            f"{start} {text.size(sum(self.needs))} on each device: {inputs} for its state and batches, {scratch} of "
            f"scratch memory for activations and the like, and {outputs} for its results."
        )

    def remedies(self, others: Iterable[str]) -> Iterator[str]:
        if self.examples > self.layout.parts:
            yield "Lower batch_size, or the size of the data's own batches."
        yield from others
        if self.layout.everywhere.num_devices > 1 and not any(map(devices.spec_of, self.state)):
            yield "Call fsdp(model), so that each device holds only a part of the state."
        else:
            yield "Use more devices: pass them as mesh=, and shard the model over them with fsdp(model, mesh)."


@contextmanager
def explaining(
    step: str, demand: Callable[[], Demand | None], remedies: Callable[[], Iterable[str]] = tuple
) -> Iterator[None]:
    """Adds a note to JAX's own error, so that a program which catches it still does."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either
        if _RAN_OUT.search(str(error)) and (found := demand()):
            advice = [f"- {each}" for each in found.remedies(remedies())]
            error.add_note("\n".join([found.describe(step), "To need less:", *advice]))
        raise
