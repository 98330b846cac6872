"""API calls as columns, of which every join that looks back at them shares one copy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.arrays import joined_columns
from gpucollect.collector.aggregator.recent import Recent
from gpucollect.collector.aggregator.valid_rows import TimedRows
from gpucollect.collector.records import MAX_TABLE_ID, Int64s

Uint32s = NDArray[np.uint32]


class Calls(NamedTuple):
    starts: Int64s
    ends: Int64s
    correlations: Uint32s
    threads: Uint32s
    names: Uint32s
    """At most one past the highest id that a name can have."""

    @classmethod
    def of(cls, timed: TimedRows) -> "Calls":
        rows = timed.rows
        names = rows["name"].copy()
        if names.max() > MAX_TABLE_ID:
            names = np.minimum(names, MAX_TABLE_ID + 1)
        return cls(*timed.spans, rows["correlation"].copy(), rows["thread"].copy(), names)

    def at(self, where: slice | NDArray[Any]) -> "Calls":
        return Calls._make([column[where] for column in self])

    def middles_ns(self, positions: NDArray[np.intp]) -> Int64s:
        """For setting calls against the system's clock, which CUPTI's may be a little off."""
        return (self.starts.take(positions) + self.ends.take(positions)) >> 1


NO_CALLS = Calls._make(np.empty(0, code) for code in ("i8", "i8", "u4", "u4", "u4"))


class RecentCalls(Recent[Calls]):
    """`key` gives the column that they are looked up by."""

    def __init__(self, key: Callable[[Calls], NDArray[Any]], max_rows: int) -> None:
        super().__init__(max_rows)
        self._key = key

    def add(self, calls: Calls) -> None:
        if len(keys := self._key(calls)):
            self._append(calls, len(keys), int(keys.min()), int(keys.max()))

    def around(self, low: int, high: int) -> Calls:
        """Every call with a key in this interval, among others, oldest first."""
        parts = self._overlapping(low, high)
        if not parts:
            return NO_CALLS
        first = (self._key(parts[0]) >= low).argmax()
        parts[0] = parts[0].at(slice(first, None))
        return Calls._make(joined_columns(parts))
