"""Keeping the processes of a job in step when each runs its own loader."""

import itertools
from collections.abc import Iterator

import numpy as np

from nnxfit._base import cluster
from nnxfit._base.types import Json
from nnxfit.data._blocks import Item
from nnxfit.data._fields import BatchSpec

# Agreeing waits for the devices, so it is done for several batches at a time.
_BATCHES_AGREED_AT_ONCE = 16


def agree(items: Iterator[Item], template: BatchSpec, state: Json, own_shares: bool, name: str) -> Iterator[Item]:
    """Batches whose specs are the same on every process, until the last process runs out.

    With `own_shares`, a global batch is all processes' batches joined, and a process that has run out
    adds no rows. Otherwise all must see the same batches.
    """
    group: list[Item] = []

    def pull() -> list[Json]:
        taken = itertools.islice(items, _BATCHES_AGREED_AT_ONCE)
        group[:] = (item._replace(leaves=[np.array(leaf) for leaf in item.leaves]) for item in taken)
        return [(*item.spec.resized(0).shapes, (item.spec.size,)) for item in group]

    while any(offers := cluster.together(pull)):
        for step, offered in enumerate(itertools.zip_longest(*offers)):
            sizes = tuple(offer[-1][0] if offer else 0 for offer in offered)
            shapes, *others = [tuple(map(tuple, offer[:-1])) for offer in offered if offer]
            if any(other != shapes for other in others) or (not own_shares and len(set(sizes)) > 1):
                raise ValueError(
                    f"The processes' batches of {name} do not fit together: they have {sizes} rows, of shapes "
                    f"{[shapes, *others]}. Pad examples to one shape, and give all processes either the same "
                    "batches or shares that differ from the first batch on."
                )
            if step < len(group):
                leaves, spec, state = group[step]
            else:
                spec = template._replace(shapes=shapes, size=0)
                leaves = [np.zeros(s, d) for s, d in zip(shapes, spec.dtypes, strict=True)]
            if own_shares and not all(spec.batched):
                raise ValueError(f"With a share for each process, every field of {name} needs a batch axis.")
            yield Item(leaves, spec.resized(sum(sizes), sizes) if own_shares else spec, state)
