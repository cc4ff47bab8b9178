"""ONNX through jax2onnx.

While jax2onnx traces, it swaps Flax's layers and much of `jax.numpy` for its own, and those fail on the releases that
we support. So it gets a function that has been traced already, as one flat list of operations.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import lax
from jax.extend import core

from nnxfit._types import Leaf, PyTree, Shape

if TYPE_CHECKING:
    from onnx import ModelProto

_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"})
_PLACEMENTS = frozenset({"sharding_constraint", "reshard"})


def convert(program: core.ClosedJaxpr, inputs: Mapping[str, np.dtype], outputs: Sequence[str]) -> bytes:
    """An ONNX file with these names. `inputs` has the types that the user gave, before JAX narrowed them."""
    types = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in program.in_avals]
    with _quiet():
        import jax2onnx

        flat = _flattened(program)
        model = jax2onnx.to_onnx(core.jaxpr_as_fun(flat), types, input_names=list(inputs), output_names=list(outputs))
    for position, dtype in enumerate(inputs.values()):
        if dtype == np.int64 and types[position].dtype != dtype:  # as tokenizers give them
            _take_int64(model, position)
    return model.SerializeToString()


def runner(content: bytes) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def _flattened(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jax.make_jaxpr(functools.partial(_inline, program))(*program.in_avals)


def _inline(program: PyTree, *arguments: Leaf) -> list[Leaf]:
    jaxpr: PyTree = getattr(program, "jaxpr", program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *arguments], strict=True))

    def read(variables: Sequence[PyTree]) -> list[Leaf]:
        return [each.val if isinstance(each, core.Literal) else values[each] for each in variables]

    for eqn in jaxpr.eqns:
        name, operands, params = eqn.primitive.name, read(eqn.invars), eqn.params
        if name in _CALLS:
            results = _inline(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], *operands)
        elif name in _PLACEMENTS:
            results = operands
        elif name == "reduce_window_max" and set(params["base_dilation"] + params["window_dilation"]) == {1}:
            results = [_max_pool(operands[0], params["window_dimensions"], params["window_strides"], params["padding"])]
        elif name == "pad" and all(
            low >= 0 and high >= 0 and not inner for low, high, inner in params["padding_config"]
        ):
            results = [_pad(operands[0], operands[1], params["padding_config"])]
        elif name == "round" and params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
            results = [_round_away(operands[0])]
        elif name == "convert_element_type" and _saturates(operands[0], params["new_dtype"]):
            limits = np.iinfo(params["new_dtype"])
            within = lax.min(lax.max(operands[0], np.float32(limits.min)), np.float32(min(limits.max, 2**31 - 128)))
            # jax2onnx drops a cast to an integer that is cast back, so the fraction is cut off beforehand.
            results = [eqn.primitive.bind(lax.sign(within) * lax.floor(lax.abs(within)), **params)]
        elif name == "dynamic_slice":
            results = [eqn.primitive.bind(operands[0], *_clamped(operands, params["slice_sizes"]), **params)]
        else:
            results = eqn.primitive.bind(*operands, **{key: _flat_bodies(value) for key, value in params.items()})
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _flat_bodies(param: object) -> object:
    if type(param) is tuple:
        return tuple(map(_flat_bodies, param))
    return _flattened(param) if isinstance(param, core.ClosedJaxpr) else param


def _round_away(x: jax.Array) -> jax.Array:
    """ONNX rounds a tie to the even number."""
    whole = lax.floor(size := lax.abs(x))
    return lax.sign(x) * (whole + (size - whole >= 0.5).astype(x.dtype))


def _saturates(x: Leaf, dtype: np.dtype) -> bool:
    """A float that an integer type cannot hold gives the nearest that it can in XLA, and wraps around in ONNX."""
    return jax.numpy.result_type(x) == np.float32 and np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize <= 4


def _clamped(operands: Sequence[Leaf], sizes: Shape) -> list[Leaf]:
    """XLA moves a slice that starts outside the array into it. In ONNX, a negative start counts from the end."""
    x, *starts = operands
    clamped = []
    for start, full, size in zip(starts, x.shape, sizes, strict=False):
        kind, room = jax.numpy.result_type(start).type, full - size
        clamped.append(lax.min(lax.max(start, kind(0)), kind(room)) if isinstance(room, int) else start)
    return [*clamped, *starts[x.ndim :]]


def _max_pool(x: jax.Array, window: Shape, strides: Shape, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """As a maximum of slices. jax2onnx pools over all of an array's axes, and ONNX Runtime takes three at most."""
    x = _pad(x, np.array(-np.inf, x.dtype), padding)
    for axis, (size, stride) in enumerate(zip(window, strides, strict=True)):
        if size > 1 or stride > 1:
            shifted = (lax.slice_in_dim(x, at, x.shape[axis] - size + 1 + at, stride, axis) for at in range(size))
            x = functools.reduce(lax.max, list(shifted))
    return x


def _pad(x: jax.Array, value: Leaf, padding: Sequence[Sequence[int]]) -> jax.Array:
    """By joining arrays, since jax2onnx pads only those whose sizes are all known."""
    for axis, (before, after, *_) in enumerate(padding):
        sides = [
            [lax.broadcast(value, (*x.shape[:axis], n, *x.shape[axis + 1 :]))] if n else [] for n in (before, after)
        ]
        x = lax.concatenate([*sides[0], x, *sides[1]], axis)
    return x


def _take_int64(model: "ModelProto", position: int) -> None:
    from onnx import TensorProto, helper

    graph, given = model.graph, model.graph.input[position]
    narrowed, graphs = f"{given.name}/int32", [model.graph]
    for node in itertools.chain.from_iterable(each.node for each in graphs):
        node.input[:] = [narrowed if name == given.name else name for name in node.input]
        graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    graph.node.insert(0, helper.make_node("Cast", [given.name], [narrowed], to=TensorProto.INT32))
    given.type.tensor_type.elem_type = TensorProto.INT64


@contextmanager
def _quiet() -> Iterator[None]:
    """jax2onnx logs a traceback for each of its plugins that does not suit this JAX, used or not."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
