"""Joins work and collectives to the calls that launched them, in records that are held whole."""

import numpy as np

from gpucollect.collector.aggregator.arrays import groups
from gpucollect.collector.aggregator.collectives.launch_join import MAX_GAP_NS
from gpucollect.collector.aggregator.intervals import Spans, union
from gpucollect.collector.records import UNKNOWN, Int64s, Kind, Rows, has_valid_times

LAUNCHED_KINDS = (Kind.KERNEL, Kind.MEMCPY, Kind.MEMSET)


def timed(rows: Rows) -> Rows:
    kept: Rows = rows[has_valid_times(rows["start_ns"], rows["end_ns"])]
    return kept


def busy_ns(work: Rows) -> int:
    """The time in which any of it ran."""
    return union(Spans(work["start_ns"], work["end_ns"])).length_ns()


def positions(correlations: Int64s, rows: Rows) -> Int64s:
    """For each correlation, the first of `rows` that has it, or UNKNOWN."""
    if not len(rows):
        return np.full(len(correlations), UNKNOWN)
    known, firsts = np.unique(rows["correlation"], return_index=True)
    nearest = known.searchsorted(correlations).clip(max=len(known) - 1)
    is_found = (known[nearest] == correlations) & (correlations != 0)
    return np.where(is_found, firsts[nearest], UNKNOWN)


def launch_times(work: Rows, calls: Rows) -> Int64s:
    """When each was launched at the latest: without a call, that is when it started."""
    times_ns: Int64s = work["start_ns"].copy()
    found = positions(work["correlation"], calls)
    is_found = found != UNKNOWN
    times_ns[is_found] = np.minimum(times_ns[is_found], calls["start_ns"][found[is_found]])
    return times_ns


def kernel_correlations(collectives: Rows, launches: Rows) -> Int64s:
    """Where a source gave none, the kernel is the one that the thread launched last, or 0."""
    correlations = collectives["correlation"].astype(np.int64)
    unjoined = ((correlations == 0) & (collectives["thread"] != 0)).nonzero()[0]
    for (thread,), where in groups(collectives["thread"][unjoined]):
        own = launches[launches["thread"] == thread]
        if len(own):
            times_ns = collectives["start_ns"][unjoined[where]]
            earlier = own["start_ns"].searchsorted(times_ns, "right")
            last = own[earlier - 1]
            is_close = (earlier > 0) & (times_ns - last["end_ns"] <= MAX_GAP_NS)
            correlations[unjoined[where]] = np.where(is_close, last["correlation"], 0)
    return correlations
