"""API calls as columns, of which every join that looks back at them shares one copy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.recent import RecentColumns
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


NO_CALLS = Calls._make(np.empty(0, code) for code in ("i8", "i8", "u4", "u4", "u4"))


class Origins(NamedTuple):
    """Where and when work was asked for: what a join by correlation needs of calls."""

    correlations: Uint32s
    threads: Uint32s
    times_ns: Int64s
    """The middle of each call, since CUPTI's clock may be a little off the system's."""

    @classmethod
    def of(cls, calls: Calls) -> "Origins":
        return cls(calls.correlations, calls.threads, (calls.starts + calls.ends) >> 1)


def recent_calls(key: str, max_rows: int) -> RecentColumns[Calls]:
    return RecentColumns(NO_CALLS, key, max_rows)


def recent_origins(max_rows: int) -> RecentColumns[Origins]:
    return RecentColumns(Origins.of(NO_CALLS), "correlations", max_rows)
