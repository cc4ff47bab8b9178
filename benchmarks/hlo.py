"""Reading the text of a program that XLA has compiled and scheduled for a GPU."""

import math
import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_TRANSFERS = ("infeed", "outfeed", "send", "recv")
_VIEWS = ("bitcast", "get-tuple-element", "tuple", "opt-barrier")
_HOST_MEMORY = "S(5)"


class Array(NamedTuple):
    elements: int
    nbytes: int


class Operation(NamedTuple):
    name: str
    result: str  # its type
    kind: str
    rest: str  # its operands and attributes

    @property
    def arrays(self) -> list[Array]:
        found = []
        for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", self.result):
            elements = math.prod(map(int, filter(None, shape.split(","))))
            found.append(Array(elements, elements * int(bits or 8) // 8))
        return found

    @property
    def collective(self) -> str | None:
        """One that runs beside other work has a start and an end. The end has its results."""
        return kind if (kind := self.kind.removesuffix("-done")) in COLLECTIVES else None

    @property
    def turns(self) -> int | None:
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)
        return int(found[1]) if found else None


class Module:
    def __init__(self, text: str) -> None:
        self.overwritten_inputs = len(re.findall(r"(?:may|must)-alias", text.partition("\n")[0]))
        self._computations: dict[str, list[Operation]] = {}
        for is_entry, name, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE):
            lines = re.findall(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)", body, re.MULTILINE)
            self._computations["ENTRY" if is_entry else name] = [Operation(*line) for line in lines]

    def operations(self, computation: str = "ENTRY", times: int = 1) -> Iterator[tuple[Operation, int]]:
        """Each operation, and how often it runs at most. Those inside a fused kernel have no arrays in memory."""
        for operation in self._computations[computation]:
            yield operation, times
            for name in re.findall(r"%([\w.-]+)", operation.rest) if operation.kind != "fusion" else ():
                if name in self._computations:
                    yield from self.operations(name, times * (operation.turns or 1))

    def collectives(self) -> Counter[str]:
        """The bytes of the results on each device, by kind."""
        found = Counter[str]()
        for operation, times in self.operations():
            if operation.collective:
                found[operation.collective] += times * sum(array.nbytes for array in operation.arrays)
        return found

    def transfers_to_host(self) -> int:
        """A branch is one, since the host reads its condition to choose which kernels to start."""
        return sum(
            times
            for each, times in self.operations()
            if each.kind in (*_TRANSFERS, "conditional")
            or _HOST_MEMORY in each.result
            or re.search(r'custom_call_target="[^"]*callback', each.rest)
        )

    def loops_of_unknown_length(self) -> int:
        return sum(each.kind == "while" and each.turns is None for each, _ in self.operations())

    def largest_array(self) -> int:
        """In elements."""
        return max(array.elements for each, _ in self.operations() for array in each.arrays)

    def most_gathered(self, sizes: Container[int]) -> int:
        """The most elements of gathered arrays of these sizes that wait for their last use at one time."""
        gathered: list[tuple[int, int]] = []  # where each is made, and its elements
        last_use: dict[int, int] = {}
        holds: dict[str, list[int]] = {}
        for place, each in enumerate(self._computations["ENTRY"]):
            used = [i for name in re.findall(r"%([\w.-]+)", each.rest) for i in holds.get(name, ())]
            if each.collective == "all-gather":
                used = list(range(len(gathered), len(gathered) + len(each.arrays)))
                gathered += [(place, array.elements) for array in each.arrays]
            elif each.kind == "get-tuple-element":
                used = [i for i in used if gathered[i][1] in {array.elements for array in each.arrays}]
            if each.collective == "all-gather" or each.kind in _VIEWS:
                holds[each.name] = used
            last_use |= dict.fromkeys(used, place)
        spans = [(start, last_use[i], elements) for i, (start, elements) in enumerate(gathered) if elements in sizes]
        return max((sum(n for start, end, n in spans if start <= at <= end) for at, _, _ in spans), default=0)
