"""The insides of PyTorch's and Hugging Face's loaders."""

import copy

from nnxfit._types import Data


def with_own_workers(loader: Data) -> Data:
    """Persistent workers have one iterator, which a second reader of the same DataLoader would rewind."""
    if getattr(loader, "persistent_workers", False):
        loader = copy.copy(loader)
        loader._iterator = None
    return loader


def splits_a_shuffle(stream: Data) -> bool:
    """Whether a Hugging Face stream is cut by position in an order that `set_epoch` would change.

    `take` and `skip` keep the order of the shards below them, but not that of a shuffle. A filter keeps neither.
    """

    def search(step: Data, is_cut: bool, is_filtered: bool) -> bool:
        name = type(step).__name__
        is_cut, is_filtered = is_cut or name.startswith(("Take", "Skip")), is_filtered or name.startswith("Filtered")
        may_drop = is_filtered or getattr(step, "batched", False)  # a batched map may give fewer rows than it gets
        if (is_cut and "Shuffled" in name) or (may_drop and getattr(step, "with_indices", False)):
            return True
        inner = [*getattr(step, "ex_iterables", ()), getattr(step, "ex_iterable", None)]
        return any(search(each, is_cut, is_filtered) for each in inner if each is not None)

    return search(getattr(stream, "_ex_iterable", None), False, False)
