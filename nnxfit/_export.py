"""A trained model as one file that runs without its class."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import jax
import numpy as np
from flax import nnx

from nnxfit._base import checks, devices, files
from nnxfit._base.files import PathLike, local_path
from nnxfit._base.graph import Arrays, by_path, eval_graph, name_of, require_concrete
from nnxfit._base.text import some
from nnxfit._compiler import onnx_file
from nnxfit._job.fields import CallReader
from nnxfit._types import PyTree
from nnxfit.data._fields import common_length
from nnxfit.data._reader import to_numpy

_MOST_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_ONNX_TOLERANCE = 1e-3


def export(
    model: nnx.Module,
    path: PathLike,
    example: PyTree,
    *,
    platforms: Sequence[str] | None = None,
    shapes: PyTree = None,
    constraints: Sequence[str] = (),
) -> None:
    """Writes the model and its weights to one file, which runs in eval mode at any batch size.

    Args:
        model: any NNX module.
        path: the file to write. If it ends in `.onnx`, the format is ONNX (extra `onnx`), and the file is written only
            if ONNX Runtime reproduces the model's outputs for `example`. Any other name gets JAX's format (extra
            `export`), which needs only JAX to run.
        example: a batch of inputs, which fixes the dtypes and the axes that are not symbolic. Several inputs are a
            tuple or a dict, as for `predict`, and `call` takes them in that same form.
        platforms: where JAX's format may run, such as `("cpu", "cuda", "tpu")`. None means the CPU and the current
            platform.
        shapes: a name for each axis that may have any size, such as "batch, length". "_" and "..." keep the example's
            sizes. One string applies to all inputs; a tuple or dict has a string for each. None means "batch, ...".
        constraints: limits on those names, such as `["length <= 512"]`.

    >>> from pathlib import Path
    >>> from nnxfit import export
    >>> export(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), "model.jax", np.ones((2, 3), np.float32))
    >>> jax.export.deserialize(Path("model.jax").read_bytes()).call(np.ones((5, 3), np.float32)).shape
    (5, 2)
    """
    checks.model(model, "export(model, path, example)")
    target = local_path("path", path)
    is_onnx = target.name.lower().endswith(".onnx")
    if missing := [
        name for name in (("jax2onnx", "onnxruntime") if is_onnx else ("flatbuffers",)) if not find_spec(name)
    ]:
        raise ImportError(
            f"export needs {missing[0]}: install nnxfit with its extra `{'onnx' if is_onnx else 'export'}`."
        )
    if is_onnx and platforms:
        raise ValueError("platforms is for JAX's own format. An ONNX file runs wherever its runtime does.")
    reader = CallReader(model, needs_labels=False, may_have_labels=False)
    inputs = jax.tree.map(np.asarray, to_numpy(example))  # with keys in the order that a trace has them
    reader.batch(inputs)
    common_length(inputs)
    types = _symbolic_types(inputs, shapes, [constraints] if isinstance(constraints, str) else constraints)
    graph = eval_graph(model)
    require_concrete(graph)
    weights = devices.to_host(graph.arrays)
    if is_onnx and (size := sum(array.nbytes for array in weights)) > _MOST_ONNX_BYTES:
        raise ValueError(f"One ONNX file holds under 2 GiB, and the weights have {size / 2**30:.2f}. Use JAX's format.")

    def apply(weights: Arrays, inputs: PyTree) -> PyTree:
        model = graph.merge(list(map(jax.numpy.asarray, weights)))
        return reader.call(model, reader.on_device(inputs).inputs, jax.random.key(0), training=False)

    with jax.set_mesh(None):
        forward = _for_any_size(partial(apply, weights), inputs, types, named_axes=shapes is not None)
        if is_onnx:
            content = _onnx(forward, partial(jax.jit(apply), weights), inputs, types, _input_names(reader, inputs))
        else:
            platforms = platforms or sorted({"cpu", jax.export.default_export_platform()})
            content = bytes(jax.export.export(forward, platforms=platforms)(types).serialize())
    target.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(target, content)


def _symbolic_types(inputs: PyTree, shapes: PyTree, constraints: Sequence[str]) -> PyTree:
    arrays, texts = by_path(inputs), by_path(shapes)
    known = {path[:depth] for path in arrays for depth in range(len(path) + 1)}
    if wrong := [repr(name_of(path)) for path, text in texts.items() if path not in known or not isinstance(text, str)]:
        raise ValueError(
            f"shapes must be a text such as 'batch, length', or have one for some of the inputs "
            f"{some((repr(name_of(path)) for path in arrays), 12)}, and has something else at {some(wrong)}."
        )
    specs = [next((text for at, text in texts.items() if path[: len(at)] == at), "batch, ...") for path in arrays]
    narrow = [jax.ShapeDtypeStruct(x.shape, jax.numpy.result_type(x)) for x in arrays.values()]
    try:
        types = jax.export.symbolic_args_specs(narrow, specs, constraints=tuple(constraints))
        if shapes is not None or constraints:
            _require_fit(list(arrays.values()), types)
    except (ValueError, IndexError) as error:
        given = some(f"{spec!r} for {x.shape}" for spec, x in zip(specs, narrow, strict=True))
        raise ValueError(f"shapes and constraints do not fit the example, with {given}: {error}") from None
    return jax.tree.unflatten(jax.tree.structure(inputs), types)


def _require_fit(inputs: PyTree, types: PyTree) -> None:
    jax.export.export(jax.jit(lambda inputs: inputs))(types).call(inputs)


def _for_any_size(
    forward: Callable[[PyTree], PyTree], inputs: PyTree, types: PyTree, *, named_axes: bool
) -> jax.stages.Wrapped:
    advice = "State its limits, as in constraints=['length <= 512'], or fix its size with '_' in shapes."
    try:
        try:
            (traced := jax.jit(forward)).trace(types)
        except TypeError:  # `len(x)` and its like need a batch size that is known
            (traced := jax.jit(_example_by_example(forward, inputs))).trace(types)
    except jax.errors.InconclusiveDimensionOperation as error:
        raise ValueError(
            f"The model depends on the size of an axis that is symbolic. {str(error).splitlines()[0]} {advice}"
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        if named_axes:
            error.add_note(f"The model may depend on the size of an axis that is symbolic. {advice}")
        raise
    return traced


def _example_by_example(forward: Callable[[PyTree], PyTree], inputs: PyTree) -> Callable[[PyTree], PyTree]:
    """`forward` on batches of one, vectorised. That is the same function if examples do not interact."""

    def one(example: PyTree) -> PyTree:
        return jax.tree.map(lambda y: y[0], forward(jax.tree.map(lambda x: x[None], example)))

    def close(a: jax.Array, b: jax.Array) -> bool:
        tolerance = 1e-2 * float(abs(b).max())
        return a.shape == b.shape and float(abs(a - b).max()) <= tolerance

    expected = jax.jit(forward)(inputs)
    if common_length(inputs) < 2 or not jax.tree.all(jax.tree.map(close, jax.jit(jax.vmap(one))(inputs), expected)):
        raise ValueError(
            "The model needs a known batch size, as len(x) does, and the example does not show that it treats "
            "examples independently. Write x.shape[0] in the model, or give an example of several different inputs."
        )
    return jax.vmap(one)


def _input_names(reader: CallReader, inputs: PyTree) -> list[str]:
    """A dict's keys, and otherwise the arguments of `__call__`."""
    arguments = {tuple(map(str, place)): name for name, place in reader.fields.inputs.items()}
    by_key = isinstance(inputs, Mapping)
    return [name_of(path) if by_key else arguments.get(path, name_of(("input", *path))) for path in by_path(inputs)]


def _onnx(
    forward: jax.stages.Wrapped, reference: Callable[[PyTree], PyTree], inputs: PyTree, types: PyTree, names: list[str]
) -> bytes:
    traced = forward.trace(types)
    outputs = [
        name_of(path) if path and not path[0].isdecimal() else "_".join(("output", *path))
        for path in by_path(traced.out_info)
    ]
    outputs = [f"output_{name}" if name in names else name for name in outputs]
    kinds = zip(jax.tree.leaves(inputs), jax.tree.leaves(types), strict=True)
    dtypes = {
        name: x.dtype if x.dtype == np.int64 else kind.dtype for name, (x, kind) in zip(names, kinds, strict=True)
    }
    with jax.default_matmul_precision("highest"):
        tries = [(each, jax.tree.leaves(reference(each))) for each in _at_other_sizes(inputs, types)]
    try:
        content = onnx_file.convert(traced.jaxpr, dtypes, outputs)
        run = onnx_file.runner(content)
        for each, expected in tries:
            given = {name: x.astype(dtypes[name]) for name, x in zip(names, jax.tree.leaves(each), strict=True)}
            for name, found, wanted in zip(outputs, run(given), map(np.asarray, expected), strict=True):
                wanted = wanted.astype(np.float64)
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                if found.shape != wanted.shape or not np.allclose(found, wanted, 0, _ONNX_TOLERANCE * scale, True):
                    shapes = some(str(x.shape) for x in given.values())
                    raise ValueError(f"in ONNX Runtime, {name!r} differs from the model's for inputs of shape {shapes}")
    except Exception as error:  # the converter and the runtime fail in many ways
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:400].rstrip(".")
        raise ValueError(
            f"jax2onnx cannot convert this model with JAX {jax.__version__}, so nothing is written. {reason}. "
            "Use JAX's own format, with a name such as model.jax."
        ) from error
    return content


def _at_other_sizes(inputs: PyTree, types: PyTree) -> Iterator[PyTree]:
    """The example, and then the same with each symbolic axis at the nearest other size that is allowed."""

    def resized(name: str, change: int, x: np.ndarray, kind: jax.ShapeDtypeStruct) -> np.ndarray:
        for axis in (axis for axis, size in enumerate(kind.shape) if str(size) == name):
            x = x.take(np.arange(x.shape[axis] + change), axis, mode="wrap")
        return x

    yield inputs
    sizes = (size for kind in jax.tree.leaves(types) for size in kind.shape if jax.export.is_symbolic_dim(size))
    for name in dict.fromkeys(map(str, sizes)):
        for change in (1, -1, 2, -2, 4, -4, 8, -8, 16, -16, 32, -32):
            with suppress(ValueError):
                _require_fit(other := jax.tree.map(partial(resized, name, change), inputs, types), types)
                yield other
                break
