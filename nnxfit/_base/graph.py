"""NNX objects as one static structure and a flat list of plain arrays, in train mode or eval mode."""

import copy
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr
from jax.sharding import Sharding

from nnxfit._base.text import some
from nnxfit._types import Leaf, Node, PyTree, Shape

KeyPath = tuple[str, ...]
Arrays = list[Leaf]
# For reading stored arrays: what there is, which sharding each is wanted in, and the result.
Types = dict[KeyPath, tuple[Shape, np.dtype]]
Wanted = Mapping[KeyPath, Sharding | None]
Loaded = dict[KeyPath, np.ndarray | jax.Array]

# The value that each flag has in training. In scoring it has the other.
FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False, "use_running_average": False}
_FLAX_FLAGS = ("deterministic", "use_running_average")

# `caller(graph, fn, arrays, batch)` calls the user's code for `Graph.apply`, where the active mesh needs that.
caller: ContextVar[Callable[..., PyTree] | None] = ContextVar("caller", default=None)
_values: ContextVar[Sequence[tuple[Leaf, Leaf]]] = ContextVar("values", default=())


@contextmanager
def with_values(traced: PyTree, first_batch: PyTree) -> Iterator[None]:
    """Lets a model that is being traced check the values that the first batch has for one of its inputs."""
    token = _values.set(list(zip(jax.tree.leaves(traced), jax.tree.leaves(first_batch), strict=False)))
    try:
        yield
    finally:
        _values.reset(token)


def values_of(array: Leaf) -> Leaf | None:
    """The array itself, or for a tracer what `with_values` says of it."""
    if not isinstance(array, jax.core.Tracer):
        return array
    return next((values for traced, values in _values.get() if traced is array), None)


def name_of(path: KeyPath) -> str:
    return "/".join(path)


def path_of(keys: Sequence[object]) -> KeyPath:
    """A pytree path as names, without the `.value` that a Variable adds."""
    boxed = jax.tree_util.GetAttrKey("value")
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys if key != boxed)


def by_path(tree: PyTree, is_leaf: Callable[[object], bool] | None = None) -> dict[KeyPath, Leaf]:
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def without_intermediates(node: Node) -> Node:
    """A copy without Intermediates, which is what a checkpoint holds. It shares the arrays."""
    return _without(node, lambda value: isinstance(value, nnx.Intermediate))


def without_sown(node: Node) -> Node:
    """A copy without the values of `sow`, which would otherwise grow with every call. It shares the arrays.

    An Intermediate that holds one array stays, since the model may have declared it and assign to it.
    """
    return _without(node, lambda value: isinstance(value, nnx.Intermediate) and _is_sown(value))


class Graph:
    """The result of walking NNX objects once.

    Typed random keys appear in `arrays` as their integer data, so that placing, copying and saving
    need no special case for them.
    """

    def __init__(self, node: Node) -> None:
        self._graphdef, self._state = nnx.split(node)
        leaves, self._treedef = jax.tree.flatten_with_path(self._state)
        self._keys = [keys for keys, _ in leaves]
        self._key_impls = {i: _key_impl(leaf) for i, (_, leaf) in enumerate(leaves) if is_key(leaf)}
        self.arrays: Arrays = [_plain(leaf) for _, leaf in leaves]

    @cached_property
    def paths(self) -> list[KeyPath]:
        return list(map(path_of, self._keys))

    @cached_property
    def boxed_paths(self) -> list[KeyPath]:
        """The paths, including the `value` that a Variable adds."""
        return [tuple(jax.tree_util.keystr((key,), simple=True) for key in keys) for keys in self._keys]

    @property
    def structure(self) -> Hashable:
        return self._graphdef, self._treedef

    def without_arrays(self) -> "Graph":
        """A copy that holds only their types, and so keeps no memory alive."""
        graph, types = copy.copy(self), types_of(self.arrays)
        vars(graph).update(arrays=types, _state=jax.tree.unflatten(self._treedef, types))
        return graph

    def select(self, only: nnx.filterlib.Filter) -> list[int]:
        """The positions of the arrays that an NNX filter picks."""
        picked = by_path(nnx.filter_state(self._state, only))
        return [i for i, path in enumerate(self.paths) if path in picked]

    def variables(self) -> dict[KeyPath, nnx.Variable]:
        """The objects' own Variables. One that holds a single array has that array's path."""
        found = by_path(self._state, is_leaf=lambda node: isinstance(node, nnx.Variable))
        return {path: node for path, node in found.items() if isinstance(node, nnx.Variable)}

    def merge(self, arrays: Arrays) -> Node:
        """New objects that hold `arrays`."""
        return nnx.merge(self._graphdef, self._unflatten(arrays))

    def apply(self, fn: Callable[[Node, PyTree], PyTree], arrays: Arrays, batch: PyTree) -> PyTree:
        """The arrays that `fn(objects, batch)` returns, with None in the place of anything else."""

        def only_arrays(objects: Node, batch: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else None, fn(objects, batch))

        call = caller.get()
        return call(self, only_arrays, arrays, batch) if call else only_arrays(self.merge(arrays), batch)

    def trace(self, fn: Callable[[Node, PyTree], PyTree], batch: PyTree) -> tuple[ClosedJaxpr, PyTree]:
        """The jaxpr of `apply`, and the types of what it returns. Nothing is computed."""
        with jax.disable_jit(False):
            return jax.make_jaxpr(partial(self.apply, fn), return_shape=True)(*types_of((self.arrays, batch)))

    def write(self, node: Node, arrays: Arrays) -> None:
        """Puts `arrays` into objects of this structure."""
        nnx.update(node, self._unflatten(arrays))

    def read(self, node: Node, before: Arrays) -> Arrays:
        """The arrays of `node` after a step, without the values that the step added with `sow`."""
        graphdef, state = nnx.split(node)
        found = by_path(state)
        has_changed = graphdef != self._graphdef or found.keys() != set(self.paths)
        if has_changed and (lost := list(_changes_of_structure(self.merge(before), node))):
            warnings.warn(
                f"The step sets {some(lost)}, and that does not last to the next step. To keep a value, store it in "
                "an nnx.Variable that __init__ creates with an array of its final shape.",
                stacklevel=1,
            )
        after = [_plain(found.get(path, old)) for path, old in zip(self.paths, before, strict=True)]
        for i, (old, new) in enumerate(zip(before, after, strict=True)):
            if new is old or jax.numpy.shape(new) == jax.numpy.shape(old):
                continue
            if i not in self.select(nnx.Intermediate):
                raise ValueError(
                    f"A step must keep the shape of every Variable, and {name_of(self.paths[i])} went from "
                    f"{jax.numpy.shape(old)} to {jax.numpy.shape(new)}. Create it with its final shape, or "
                    "make it an nnx.Intermediate if it need not outlive the step."
                )
            after[i] = old
        return after

    def changes(self, node: Node, before: Arrays) -> dict[int, Leaf]:
        """The arrays that a step has assigned, by position."""
        return {i: jax.numpy.asarray(x) for i, x in enumerate(self.read(node, before)) if x is not before[i]}

    def _unflatten(self, arrays: Arrays) -> nnx.State:
        leaves = list(arrays)
        for i, impl in self._key_impls.items():
            leaves[i] = _apply(partial(jax.random.wrap_key_data, impl=impl), leaves[i])
        return jax.tree.unflatten(self._treedef, leaves)


def types_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jax.numpy.shape(x), jax.numpy.result_type(x)), tree)


def replaced(arrays: Arrays, changes: dict[int, Leaf]) -> Arrays:
    return [changes.get(i, array) for i, array in enumerate(arrays)]


def eval_graph(model: nnx.Module) -> Graph:
    """The model in eval mode. The model itself keeps its mode."""
    model = without_sown(model)
    set_mode(model, training=False)
    return Graph(model)


def require_concrete(graph: Graph) -> None:
    for path, array in zip(graph.paths, graph.arrays, strict=True):
        if isinstance(array, jax.ShapeDtypeStruct):
            raise ValueError(
                f"{name_of(path)} has a shape and no values, as from nnx.eval_shape. Fill the model with "
                "load_ckpt first, or build it without nnx.eval_shape."
            )


def _without(node: Node, unwanted: Callable[[object], bool]) -> Node:
    node = nnx.clone(node)
    for _, module in nnx.iter_modules(node):
        for name in [name for name, value in vars(module).items() if unwanted(value)]:
            delattr(module, name)
    return node


def _is_sown(variable: nnx.Variable) -> bool:
    return isinstance(value := variable.get_value(), tuple) and len(value) > 0


def _changes_of_structure(before: Node, after: Node) -> Iterator[str]:
    """The attributes that a step has added as Variables, or has changed as plain Python values."""
    earlier = dict(nnx.iter_modules(before))
    for path, module in nnx.iter_modules(after):
        held = vars(earlier[path]) if path in earlier else {}
        for name, value in vars(module).items():
            if isinstance(value, nnx.Variable):
                old = held.get(name)
                is_new = not isinstance(old, nnx.Variable) or by_path(old).keys() != by_path(value).keys()
                lost = is_new and not isinstance(value, nnx.Intermediate) and not _is_sown(value)
            else:
                old = held.get(name)
                lost = isinstance(old, int | float) and name not in FLAGS and repr(old) != repr(value)
            if lost:
                yield f"{type(module).__name__}.{name}"


def is_key(leaf: Leaf) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Leaf) -> Leaf:
    return _apply(jax.random.key_data, leaf) if is_key(leaf) else leaf


def _apply(fn: Callable[[Leaf], Leaf], leaf: Leaf) -> Leaf:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(fn, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    return fn(leaf)


def _key_impl(key: Leaf) -> Leaf:
    found = []
    _apply(lambda k: found.append(jax.random.key_impl(k)), key)
    return found[0]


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


def set_mode_for_now(model: nnx.Module, *, training: bool) -> Callable[..., None]:
    """Sets a mode, and returns a function that brings the earlier one back: in all modules, or in those given."""
    before = [(module, dict(vars(module))) for _, module in nnx.iter_modules(model)]
    set_mode(model, training=training)
    earlier = [
        (module, name, value)
        for module, attributes in before
        for name, value in attributes.items()
        if name in _FLAX_FLAGS or vars(module).get(name) is not value
    ]

    def restore(only: Iterable[nnx.Module] | None = None) -> None:
        chosen = None if only is None else set(map(id, only))
        for module, name, value in earlier:
            if chosen is None or (id(module) in chosen and value is not None):  # None is a mode that was never set
                setattr(module, name, value)

    return restore
