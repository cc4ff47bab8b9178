"""Names for the types that Python cannot spell."""

from typing import Any, TypeAlias

# Arrays, alone or nested in tuples and dicts.
PyTree: TypeAlias = Any
# A data set in any of the forms that docs/data.md lists.
Data: TypeAlias = Any
# What a data set holds or yields, before it is converted: whole arrays, a batch or an example.
RawItem: TypeAlias = Any
Json: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
