"""A trained model as one file that runs without its class."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

import jax
from flax import nnx

from nnxfit._base import checks, devices, files
from nnxfit._base.files import PathLike, local_path
from nnxfit._base.graph import eval_graph, require_concrete
from nnxfit._base.types import PyTree
from nnxfit._steps.fields import CallReader
from nnxfit.data._convert import to_numpy
from nnxfit.data._fields import common_length


def export(model: nnx.Module, path: PathLike, example: PyTree, *, platforms: Sequence[str] | None = None) -> None:
    """Writes the model in eval mode, weights included, for any batch size. Needs the extra `export`.

    A process with JAX alone runs it as `jax.export.deserialize(Path(path).read_bytes()).call(inputs)`.

    Args:
        example: a batch of inputs, which fixes the dtypes and all axes but the first. Several inputs are a
            tuple or a dict, as for `predict`, and `call` takes them in that same form.
        platforms: where it may run, such as `("cpu", "cuda", "tpu")`. None means the CPU and the present one.
    """
    checks.model(model, "export(model, path, example)")
    target = local_path("path", path)
    if find_spec("flatbuffers") is None:
        raise ImportError("export needs flatbuffers: install nnxfit with its extra `export`.")
    reader = CallReader(model, needs_labels=False, may_have_labels=False)
    inputs = to_numpy(example)
    reader.batch(inputs)
    common_length(inputs)
    graph = eval_graph(model)
    require_concrete(graph)
    weights = devices.to_host(graph.arrays)

    def forward(inputs: PyTree) -> PyTree:
        model = graph.merge(list(map(jax.numpy.asarray, weights)))
        return reader.call(model, reader.on_device(inputs).inputs, jax.random.key(0), training=False)

    (batch,) = jax.export.symbolic_shape("batch")
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), jax.numpy.result_type(x)), inputs)
    platforms = platforms or sorted({"cpu", jax.export.default_export_platform()})
    with jax.set_mesh(None):
        try:
            traced = jax.jit(forward)
            traced.trace(types)
        except TypeError:  # `len(x)` and its like need a batch size that is known
            traced = jax.jit(_example_by_example(forward, inputs))
        exported = jax.export.export(traced, platforms=platforms)(types)
    target.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(target, bytes(exported.serialize()))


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
            "examples apart. Write x.shape[0] in the model, or give an example of several different inputs."
        )
    return jax.vmap(one)
