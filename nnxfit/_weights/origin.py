"""Where a pretrained model came from, and which of its arrays have changed since."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from nnxfit._base import devices
from nnxfit._base.graph import KeyPath, by_path
from nnxfit._types import Leaf, Shape
from nnxfit._weights.tensor_files import checksum

_ATTRIBUTE = "_origin"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A static attribute of the model, so it is in no checkpoint.

    Attributes:
        name: the model's name on the Hub, or its folder's absolute path.
        revision: its commit on the Hub.
        files: the name and the text of config.json and of the other settings that go with the weights.
        fingerprints: of each array as the base model's files have it.
        spare: the name, the shape and the float32 bytes of each saved array that is only kept to be saved again.
    """

    name: str
    revision: str | None
    files: tuple[tuple[str, str], ...]
    fingerprints: tuple[tuple[KeyPath, int], ...]
    spare: tuple[tuple[str, Shape, bytes], ...]

    def __repr__(self) -> str:
        return f"Origin({self.name!r}, revision={self.revision!r})"

    def attach(self, model: nnx.Module) -> None:
        setattr(model, _ATTRIBUTE, self)


def origin_of(model: nnx.Module) -> Origin | None:
    return found if isinstance(found := getattr(model, _ATTRIBUTE, None), Origin) else None


def pretrained_parts(model: nnx.Module) -> Iterator[tuple[KeyPath, nnx.Module]]:
    """The modules that came from `pretrained`, at any depth."""
    return ((tuple(map(str, path)), module) for path, module in nnx.iter_modules(model) if origin_of(module))


def base_arrays(model: nnx.Module) -> dict[KeyPath, Leaf]:
    """The weights and statistics, without adapters."""
    return by_path(nnx.state(model, nnx.All(nnx.Any(nnx.Param, nnx.BatchStat), nnx.Not(nnx.LoRAParam))))


def changed(model: nnx.Module) -> list[KeyPath]:
    """The base arrays that the files of a pretrained model do not hold: they are new, or were trained."""
    origin = origin_of(model)
    known = dict(origin.fingerprints) if origin else {}
    return [
        path for path, array in base_arrays(model).items() if path not in known or known[path] != fingerprint(array)
    ]


def base_sum(fingerprints: Mapping[KeyPath, int], model: nnx.Module) -> dict[str, int]:
    """One checksum for the backbone's arrays among these, under the name of the dtypes that it holds for."""
    backbone = sorted(path for path in fingerprints if path[0] not in ("head", "pooler"))
    arrays = base_arrays(model)
    dtypes = " ".join(sorted({arrays[path].dtype.name for path in backbone}))
    return {dtypes: checksum(np.array([fingerprints[path] for path in backbone], np.uint32))}


def fingerprint(array: Leaf) -> int:
    """A checksum of an array. Where it is split between processes, all of them must call this."""
    if isinstance(array, jax.Array) and (jax.default_backend() != "cpu" or not array.is_fully_addressable):
        (array,) = devices.to_host([array.copy()])  # an array keeps what is fetched of it, and its copy is dropped
    return checksum(np.asarray(array))
