"""What a resume point holds, and the one place that knows how it is stored.

Each stored name is spelt out here, so that renaming a field in the code strands no run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from nnxfit._base import cluster
from nnxfit._base.files import Row
from nnxfit._base.graph import Arrays, Graph, KeyPath, by_path
from nnxfit._base.period import Progress
from nnxfit._engine.accumulator import Totals
from nnxfit._store.format import SavedCheckpoint
from nnxfit._store.model import differences, type_of
from nnxfit._types import Json, Leaf, Metric
from nnxfit.data._source import Cursor


class PendingActions(NamedTuple):
    """A step whose actions are still to be done. A resume point has one if they did not all succeed."""

    before: Progress
    train: dict[str, Metric]


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    """All that a run needs to go on, beside its arrays. With no arguments, it is the start of a new run."""

    done: Progress = field(default_factory=Progress)
    epoch: int = 0
    ended: str | None = None  # "finished", "stopped" or "pruned"
    until: str = ""
    cursor: Cursor = field(default_factory=Cursor)
    looped: bool | None = None
    actions: Mapping[str, Json] = field(default_factory=dict)
    pending: PendingActions | None = None
    totals: Totals | None = None
    history: Sequence[Row] = ()
    best_steps: Sequence[int] = ()


def encode(point: ResumePoint, graph: Graph, state: Arrays, identity: Json) -> tuple[dict[KeyPath, Leaf], Json]:
    """The arrays, the state's first, and what goes into the manifest. All processes must call this."""
    arrays = dict(zip(_stored_paths(graph), state, strict=True))
    if totals := point.totals:
        named = {"high": totals.high, "low": totals.low, "latest": totals.latest, "failed_at": totals.failed_at}
        arrays |= {("totals", name): array for name, array in named.items()}
        arrays |= {("totals", "tallies", *path): array for path, array in by_path(totals.tallies).items()}
    unfinished = None
    if pending := point.pending:
        unfinished = [progress_to_list(pending.before), {k: np.asarray(v).tolist() for k, v in pending.train.items()}]
    loop = {
        "epoch": point.epoch,
        "ended": point.ended,
        "until": point.until,
        "cursor": [point.cursor.epoch, point.cursor.batches, point.cursor.state],
        "looped": point.looped,
        "actions": point.actions,
        "done": point.done.stored(),
        "unfinished": unfinished,
    }
    about = {
        "kind": "resume",
        "step": point.done.steps,
        "loop": loop,
        "loaders": cluster.gather(point.cursor.state),
        "identity": identity,
        "best_steps": point.best_steps,
    }
    return arrays, about


def progress_to_list(done: Progress) -> list[float]:
    return [done.steps, done.epochs, done.samples, done.seconds]


def progress_from_list(stored: Sequence[Json]) -> Progress:
    steps, epochs, samples, seconds = stored
    return Progress(steps=steps, epochs=epochs, samples=samples, seconds=seconds)


def saved_identity(checkpoint: SavedCheckpoint) -> Json:
    return checkpoint.about["identity"]


def misfits(checkpoint: SavedCheckpoint, graph: Graph, part: str) -> list[str]:
    """How the saved "model" or "optimizer" differs from ours. Intermediates need not fit."""
    paths = _stored_paths(graph)
    ours = dict(zip(paths, map(type_of, graph.arrays), strict=True))
    there, here = (
        {path: kind for path, kind in types.items() if path[0] == part} for types in (checkpoint.types, ours)
    )
    params = {paths[i] for i in graph.select(nnx.Param)}
    # Earlier releases kept optimizer state for statistics that a `wrt` took in by their paths.
    untrained = [path[1:] for path in ours if path[0] == "model" and path not in params]
    for path in [path for path in there if path not in here and part == "optimizer"]:
        if any(path[-len(end) :] == end for end in untrained):
            del there[path]
    return differences(there, here, params)


def decode(
    checkpoint: SavedCheckpoint, graph: Graph, shardings: Sequence[Sharding], *, with_optimizer: bool
) -> tuple[ResumePoint, dict[int, np.ndarray | jax.Array]]:
    """The point, and the saved arrays by their position in `graph`. Replicated arrays are returned as NumPy arrays."""
    types = checkpoint.types
    fitting = {
        path: i
        for i, path in enumerate(_stored_paths(graph))
        if path in types and types[path][0] == np.shape(graph.arrays[i]) and (with_optimizer or path[0] != "optimizer")
    }
    wanted = {path: None if shardings[i].is_fully_replicated else shardings[i] for path, i in fitting.items()}
    arrays = checkpoint.read(dict.fromkeys(path for path in types if path[0] == "totals") | wanted)
    loop, loaders = checkpoint.about["loop"], checkpoint.about["loaders"]
    process = jax.process_index() if saved_identity(checkpoint)["shares"] == jax.process_count() else 0
    pending = None
    if unfinished := loop["unfinished"]:
        pending = PendingActions(before=progress_from_list(unfinished[0]), train=unfinished[1])
    point = ResumePoint(
        done=Progress.from_stored(loop["done"]),
        epoch=loop["epoch"],
        ended=loop["ended"],
        until=loop["until"],
        cursor=Cursor(epoch=loop["cursor"][0], batches=loop["cursor"][1], state=loaders[process]),
        looped=loop["looped"],
        actions=loop["actions"],
        pending=pending,
        best_steps=checkpoint.about["best_steps"],
        totals=_totals({path[1:]: np.asarray(arrays[path]) for path in types if path[0] == "totals"}),
        history=checkpoint.history(),
    )
    return point, {i: arrays[path] for path, i in fitting.items()}


def _stored_paths(graph: Graph) -> list[KeyPath]:
    intermediates = set(graph.select(nnx.Intermediate))
    return [
        ("intermediates" if i in intermediates else ("model", "optimizer")[int(path[0])], *path[1:])
        for i, path in enumerate(graph.paths)
    ]


def _totals(arrays: dict[KeyPath, np.ndarray]) -> Totals | None:
    if not arrays:
        return None
    tallies: dict[str, Arrays] = {}
    for path, array in arrays.items():
        if path[0] == "tallies":
            tallies.setdefault(path[1], []).append(array)
    return Totals(
        high=arrays["high",],
        low=arrays["low",],
        latest=arrays["latest",],
        failed_at=arrays["failed_at",],
        tallies=list(tallies.values()),
    )
