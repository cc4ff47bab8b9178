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
    """Whether a Hugging Face stream has a `take` or `skip` after a `shuffle`."""

    def search(step: Data, is_cut: bool) -> bool:
        name = type(step).__name__
        is_cut = is_cut or name.startswith(("Take", "Skip"))
        inner = [*getattr(step, "ex_iterables", ()), getattr(step, "ex_iterable", None)]
        return (is_cut and "Shuffled" in name) or any(search(each, is_cut) for each in inner if each is not None)

    return search(getattr(stream, "_ex_iterable", None), False)
