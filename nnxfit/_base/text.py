"""Text for people to read."""

import itertools
import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def printable(text: object) -> str:
    """Escapes control characters, so that a user's names cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def number(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 or value == 0 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: int) -> str:
    """A number of bytes."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else counted(count, "byte")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ss") else "s")


def some(items: Iterable[str], most: int = 4, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    items = list(items)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return printable(separator.join(items[:most])) + more


def short_path(path: Path) -> str:
    """A path, relative to the working directory where it lies below it."""
    here = Path.cwd()
    return printable(path.relative_to(here) if isinstance(path, Path) and path.is_relative_to(here) else path)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def primed(name: str, copy: int) -> str:
    return name + "'" * (copy - 1)


def unique(name: str, taken: Container[str], variant: Callable[[str, int], str] = primed) -> str:
    """The name if it is free, or else the first free one of `variant(name, 2)`, `variant(name, 3)` and so on.

    Logs hold such names, so the rule must not change.
    """
    candidates = itertools.chain([name], (variant(name, copy) for copy in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def add_uniquely(metrics: dict[str, T], name: str, value: T) -> str:
    """Adds a metric and returns its name. If the name is taken, `'` is appended, so that neither value is lost."""
    if (free := unique(name, metrics)) != name:
        warnings.warn(f"Two metrics are named {name!r}, so the later is logged as {free!r}.", stacklevel=1)
    metrics[free] = value
    return free
