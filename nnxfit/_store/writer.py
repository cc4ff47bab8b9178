"""Writing a checkpoint, with all processes, so that it appears whole or not at all."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numpy as np

from nnxfit._base import cluster, files
from nnxfit._base.files import DamagedError, Row
from nnxfit._base.graph import KeyPath
from nnxfit._base.threads import in_parallel
from nnxfit._compat import orbax_files
from nnxfit._store import format, in_bucket, on_disk, storage
from nnxfit._store.format import Checksum, SavedCheckpoint
from nnxfit._store.runs import HISTORY
from nnxfit._store.shards import Chunk, Shards, Tree, uncached
from nnxfit._types import Json

Draft = on_disk.DiskDraft | in_bucket.BucketDraft

_MIN_SHARED_BYTES = 4096  # one block of a disk


def write(
    folder: Path,
    arrays: Tree,
    about: dict[str, Json],
    history: Sequence[Row] | None = None,
    *,
    earlier: Sequence[Path] | None = None,
    channel: cluster.Channel = cluster.MAIN,
    guard: Callable[[], None] = lambda: None,
) -> None:
    """Each process writes and checksums its own chunks. Then process 0 checks that all are there, and commits.

    Args:
        earlier: in a run, the checkpoints whose chunks are not stored again.
        guard: may raise, before each change that a reader or another writer could see.
    """
    place, keys = _place(folder), storage.stored_keys(arrays)
    stored = {keys[path]: shards for path, shards in arrays.items() if 0 not in shards.grid.shape}
    described = [*orbax_files.DESCRIPTIONS, *map(orbax_files.array_file, stored)] if stored else []
    described += [HISTORY] if history is not None else []

    def begin() -> str:
        chunks = [orbax_files.array_file(each, chunk) for each in stored for chunk in stored[each].grid.chunks()]
        guard()
        return place.begin(folder, described + chunks)

    def write_own() -> tuple[dict[str, Checksum], list[str]]:
        written, sums = _write_chunks(draft, stored, shares=earlier is not None)
        if cluster.leads():
            if history is not None:
                (draft.local / HISTORY).write_text(files.format_rows(history), newline="")
            _require_readable(draft.local, stored, written)
            written += described
        missing = [name for name in written if name not in sums]
        sums |= zip(missing, in_parallel(lambda n: format.checksum_of(draft.local / n), missing), strict=True)
        return sums, draft.store({name: sums[name] for name in written}, guard)

    def commit() -> None:
        manifest = {
            **about,
            "arrays": [[path, x.grid.shape, x.dtype.name, x.grid.chunk_shape] for path, x in arrays.items()],
            "files": dict(sorted(item for sums, _ in parts for item in sums.items())),
        }
        if frozen := sorted(name for _, names in parts for name in names):
            manifest["frozen"] = frozen
        draft.commit(manifest, guard)

    kind = in_bucket.BucketDraft if files.in_bucket(folder) else on_disk.DiskDraft
    draft = kind(folder, channel.on_leader(begin), lambda: _opened(earlier or ()), about["step"])
    try:
        parts = channel.together(write_own)
        channel.on_leader(commit)
    finally:
        draft.close()


def remove(folder: Path) -> None:
    """Removes a checkpoint so that a reader never finds half of it. The user's files stay."""
    _place(folder).remove(folder)


def recover(folder: Path) -> None:
    """Finishes or undoes a write or a removal of `folder` that was cut short."""
    in_bucket.recover(folder) if files.in_bucket(folder) else on_disk.recover(folder.resolve())


def tidy(run_folder: Path) -> None:
    """Clears up after a writer that was killed. The caller holds the run's lock."""
    _place(run_folder).tidy(run_folder)


def _place(folder: Path) -> ModuleType:
    return in_bucket if files.in_bucket(folder) else on_disk


def _write_chunks(
    draft: Draft, arrays: Mapping[KeyPath, Shards], *, shares: bool
) -> tuple[list[str], dict[str, Checksum]]:
    """Gives the files that are new, and the checksums that are known without reading a file."""
    own = {orbax_files.array_file(keys, chunk): (keys, chunk) for keys in arrays for chunk in arrays[keys].chunks}
    large = [name for name, (keys, _) in own.items() if arrays[keys].chunk_bytes >= _MIN_SHARED_BYTES]
    found = in_parallel(lambda name: _checksum(arrays[own[name][0]], own[name][1]), large)
    sums = dict(zip(large, found, strict=True))
    for name in large if shares else ():
        if draft.share(name, sums[name], is_frozen=arrays[own[name][0]].frozen is not None):
            del own[name]
    new: dict[KeyPath, list[Chunk]] = {keys: [] for keys in arrays}
    for name, (keys, chunk) in own.items():
        new[keys].append(chunk)
        if arrays[keys].dtype.itemsize == 1:  # a file may hold other padding bits than memory, as for int4
            sums.pop(name, None)
    storage.write_arrays(draft.local, {keys: (arrays[keys], chunks) for keys, chunks in new.items()})
    return list(own), sums


def _checksum(shards: Shards, chunk: Chunk) -> Checksum:
    """A chunk's file holds just its bytes."""
    if chunk not in shards.digests:
        host = np.asarray(uncached(shards.chunks[chunk]))
        shards.digests[chunk] = hashlib.sha256(host.ravel().view(np.uint8).data).hexdigest()
    return Checksum(shards.chunk_bytes, shards.digests[chunk])


def _require_readable(folder: Path, arrays: Mapping[KeyPath, Shards], written: list[str]) -> None:
    """Checks that orbax can read back the smallest array that this process has just written whole."""
    new = set(written)
    whole = [
        (x.chunk_bytes, keys, chunk)
        for keys, x in arrays.items()
        for chunk in x.chunks
        if x.grid.shape == x.grid.chunk_shape and orbax_files.array_file(keys, chunk) in new
    ]
    for _, keys, chunk in sorted(whole)[:1]:
        read = storage.read_arrays(folder, {keys: None})[keys]
        if not np.array_equal(read, uncached(arrays[keys].chunks[chunk]), equal_nan=True):
            raise ValueError(f"orbax does not read back the arrays that it wrote to {folder}.")


def _opened(folders: Sequence[Path]) -> list[SavedCheckpoint]:
    found = []
    for folder in folders:
        with suppress(DamagedError):
            found.append(SavedCheckpoint(folder))
    return found
