"""Filling rows of one length with whole examples."""

import bisect
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnxfit._base import checks
from nnxfit._base.task import PADDING
from nnxfit._base.text import some
from nnxfit._types import RawItem
from nnxfit.data import _padding
from nnxfit.data._fields import ANSWER_MASKS, MASK, POSITIONS, SEGMENTS, TOKENS, WEIGHTS, label_key
from nnxfit.data._padding import Pad
from nnxfit.data._reader import BatchReader

Fields = dict[Hashable, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Packing:
    """Which examples share a row.

    The rows are made once, from the lengths alone. When the data is shuffled, examples of equal length trade places
    each epoch, so every epoch has the same number of rows.

    Attributes:
        fields: for each field with a value for each token, an empty array of its type.
        copies: the fields that equal the tokens, wherever they are not -100.
        labels: the field of the labels. If the examples have none, it is made from their tokens.
        members: the examples, row after row. Row i has those from `starts[i]` to `starts[i + 1]`.
    """

    length: int
    fields: Fields
    copies: frozenset[Hashable]
    labels: Hashable
    chosen: Mapping[Hashable, float]
    lengths: np.ndarray
    members: np.ndarray
    starts: np.ndarray
    _latest: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # `members` in the epoch last asked for

    pads_labels = True

    @staticmethod
    def of(examples: Iterable[RawItem], length: int, pad: Pad) -> "Packing":
        """Reads every example once."""
        fields, copies, lengths = _measure(examples, length)
        chosen = dict(pad) if isinstance(pad, Mapping) else {}
        if unknown := [repr(name) for name in chosen if name not in fields]:
            raise ValueError(f"pad names {some(unknown)}, but the fields are {some(map(repr, fields), 12)}.")
        rows = _best_fit(lengths, length)
        return Packing(
            length=length,
            fields=fields,
            copies=copies,
            labels=label_key(fields) or "labels",
            chosen=chosen,
            lengths=lengths,
            members=np.concatenate(rows),
            starts=np.cumsum([0, *map(len, rows)]),
        )

    def for_reader(self, reader: BatchReader) -> "Packing":
        declared = reader.task and reader.task.labels
        return replace(self, labels=declared) if declared in self.fields and declared != TOKENS else self

    @property
    def rows(self) -> int:
        return len(self.starts) - 1

    def values(self) -> set[float]:
        return {0, *self.chosen.values()}

    def describe(self) -> str:
        filled = self.lengths.sum() / (self.rows * self.length)
        return f"{len(self.lengths):,} examples in {self.rows:,} rows of {self.length:,} tokens, {filled:.0%} full"

    def examples_in(self, rows: np.ndarray, seed: int | None, epoch: int) -> list[np.ndarray]:
        """A row past the last is empty. Such rows fill the last batch, so that all batches have one shape."""
        members = self.members if seed is None else self._shuffled(seed, epoch)
        starts, stops = (self.starts[np.minimum(each, self.rows)] for each in (rows, rows + 1))
        return [members[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def _shuffled(self, seed: int, epoch: int) -> np.ndarray:
        if (members := self._latest.get((seed, epoch))) is None:
            # RandomState, unlike Generator, promises the same stream in every NumPy release.
            lengths, order = (
                self.lengths[self.members],
                np.random.RandomState([seed, epoch, 1]).permutation(self.members),
            )
            members = np.empty_like(order)
            members[lengths.argsort(kind="stable")] = order[self.lengths[order].argsort(kind="stable")]
            self._latest.clear()
            self._latest[seed, epoch] = members
        return members

    def stack(self, rows: Sequence[np.ndarray], examples: Iterable[RawItem]) -> Fields:
        """A batch of these rows, given their examples in order."""
        shape, stream = (len(rows), self.length), iter(examples)
        kinds = {self.labels: np.zeros(0, np.int32)} | self.fields
        batch = {name: self._blank(name, shape, kind) for name, kind in kinds.items()}
        batch |= {name: np.zeros(shape, np.int32) for name in (MASK, SEGMENTS, POSITIONS)}
        for row, members in enumerate(rows):
            at = 0
            for segment, index in enumerate(members, start=1):
                fields, size = _per_token(next(stream), index)[0], self.lengths[index]
                if len(fields[TOKENS]) != size or fields.keys() != self.fields.keys():
                    raise ValueError(f"Example {index} has changed its length or its fields since it was packed.")
                fields |= {MASK: np.ones(size), SEGMENTS: np.full(size, segment), POSITIONS: np.arange(size)}
                if self.labels not in fields:
                    counts = np.all([fields[name] for name in (MASK, *ANSWER_MASKS & fields.keys())], axis=0)
                    fields[self.labels] = np.where(counts, fields[TOKENS].astype(np.int32), PADDING)
                for name, values in fields.items():
                    batch[name][row, at : at + size] = values
                # A loss that shifts such labels would predict this token from the example before.
                if self.labels in self.copies or self.labels not in self.fields:
                    batch[self.labels][row, at] = PADDING
                at += size
        return batch

    def _blank(self, name: Hashable, shape: tuple[int, int], kind: np.ndarray) -> np.ndarray:
        value = self.chosen.get(name, PADDING if name == self.labels else 0)
        dtype = _padding.holding(_padding.holding(kind.dtype, value), PADDING if name == self.labels else 0)
        return np.full((*shape, *kind.shape[1:]), value, dtype)


def _per_token(example: RawItem, index: int) -> tuple[Fields, list[Hashable]]:
    """The fields with a value for each token, without any padding, and the names of the other numeric fields."""
    fields = _padding.convert(example)
    tokens = fields.get(TOKENS) if isinstance(fields, Mapping) else None
    if not isinstance(tokens, np.ndarray) or tokens.ndim != 1:
        raise ValueError(
            f"pack takes examples that are dicts with a list of tokens in {TOKENS!r}, as tokenize makes them. Example "
            f"{index} is {checks.brief(example)}{f' with the fields {list(example)}' * isinstance(example, Mapping)}."
        )
    if WEIGHTS in fields and fields[WEIGHTS].size == 1:
        fields[WEIGHTS] = np.broadcast_to(fields[WEIGHTS].ravel(), tokens.shape)
    others = [name for name, value in fields.items() if getattr(value, "shape", ())[:1] != tokens.shape]
    if wrong := [name for name in others if name in (label_key(fields), MASK, WEIGHTS, *ANSWER_MASKS)]:
        raise ValueError(
            f"pack needs a value for each token in {wrong[0]!r}. Example {index} has {len(tokens)} tokens, and "
            f"{wrong[0]!r} has the shape {np.shape(fields[wrong[0]])}. To classify whole texts, use pad=True."
        )
    if SEGMENTS in fields:
        raise ValueError(f"Example {index} has {SEGMENTS!r}, so it is packed already. Leave pack out.")
    real = fields.pop(MASK, np.ones(tokens.shape)) != 0
    if POSITIONS in fields and not np.array_equal(fields.pop(POSITIONS)[real], np.arange(real.sum())):
        raise ValueError(f"pack counts each example's {POSITIONS!r} from 0, and example {index} has others.")
    return {name: value[real] for name, value in fields.items() if name not in others}, others


def _measure(examples: Iterable[RawItem], length: int) -> tuple[Fields, frozenset[Hashable], np.ndarray]:
    kinds: Fields = {}
    copies, left_out, lengths = set[Hashable](), set[Hashable](), []
    for index, example in enumerate(examples):
        fields, others = _per_token(example, index)
        lengths.append(len(tokens := fields[TOKENS]))
        if len(tokens) > length:
            raise ValueError(
                f"Example {index} has {len(tokens):,} tokens, and a row holds {length:,}. Raise pack, or cut the "
                f"examples, as tokenize(..., max_length={length}) does."
            )
        if not len(tokens):
            continue
        if not kinds:
            kinds, copies = {name: value[:0] for name, value in fields.items()}, set(fields)
        if fields.keys() != kinds.keys():
            raise ValueError(
                f"Example {index} has a value for each token in {list(fields)}, and earlier ones in {list(kinds)}. "
                "Give every example the same fields, and remove those that the model does not need."
            )
        left_out.update(others)
        for name, value in fields.items():
            if value.dtype != kinds[name].dtype:
                kinds[name] = kinds[name].astype(np.result_type(kinds[name], value))
            if name in copies and (value.ndim > 1 or not ((value == tokens) | (value == PADDING)).all()):
                copies.remove(name)
    if not kinds:
        raise ValueError("The data set is empty: its examples have no tokens.")
    if left_out:
        warnings.warn(
            f"pack leaves out {some(sorted(map(repr, left_out)))}, with no value for each token.", stacklevel=5
        )
    return kinds, frozenset(copies), np.array(lengths)


def _best_fit(lengths: np.ndarray, length: int) -> list[list[int]]:
    """From the longest example on, each goes to the fullest row that has room for it."""
    rows: list[list[int]] = []
    by_room: defaultdict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # the distinct rooms that rows have left, sorted. There are at most `length`.
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for index, size in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, size)) == len(rooms):
            rows.append(row := [])
            room = length
        else:
            row = by_room[room := rooms[at]].pop()
            if not by_room[room]:
                del rooms[at]
        row.append(index)
        if not by_room[room - size]:
            bisect.insort(rooms, room - size)
        by_room[room - size].append(row)
    return rows
