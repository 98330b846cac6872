"""Finds the NVTX ranges of GPU work: those open on the launching thread during the launch call.

The three records come in any order, except that a heartbeat follows the ranges of earlier calls.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.arrays import (
    Positions,
    groups,
    is_sorted,
    joined_columns,
    last_positions,
    rows_at,
    run_starts,
)
from gpucollect.collector.aggregator.calls import Calls, Origins, Uint32s, recent_origins
from gpucollect.collector.aggregator.recent import RecentRows
from gpucollect.collector.aggregator.valid_rows import TimedRows
from gpucollect.collector.records import Int64s, Rows

MAX_CALLS = 1 << 18
MAX_RANGES = 1 << 17
MAX_WAITING = 1 << 17
MAX_WAITING_BEATS = 50
MAX_SLOTS = 32

_NO_RANGE = -1
_STARTS_NO_WORK = re.compile("Query|Get|Peek|Event|Capturing|Attribute|Occupancy|Synchronize")
_RANGE = np.dtype(
    [("start_ns", "<i8"), ("end_ns", "<i8"), ("thread", "<u4"), ("slot", "<i2"), ("label", "<i2")]
)


def starts_no_work(call: str) -> bool:
    """Such calls are most of another tool's trace, and need not be remembered."""
    return bool(_STARTS_NO_WORK.search(call))


class Joined(NamedTuple):
    """Sums over pieces of work, under each label that they ran under. A label may come again."""

    labels: NDArray[np.int16]
    durations_ns: Int64s
    counts: Int64s


class _Work(NamedTuple):
    correlations: Uint32s
    durations_ns: Int64s
    beats: NDArray[np.int32]


class _Launched(NamedTuple):
    """Calls, each with the sums of the work that it launched."""

    threads: Uint32s
    times_ns: Int64s
    counts: Int64s
    durations_ns: Int64s


class RangeJoin:
    """Of one stream. Until its first range it keeps nothing beyond the next heartbeat."""

    def __init__(self) -> None:
        self._calls = recent_origins(MAX_CALLS)
        self._ranges = RecentRows(_RANGE, MAX_RANGES)
        self._has_ranges = False
        self._new_calls: list[Calls] = []
        self._new_work: list[tuple[int, TimedRows]] = []
        self._new_rows = 0
        self._waiting: dict[int, _Work] = {}
        self._last_before_ranges = -1
        self._beat = 0
        self._unjoined = 0

    def add_calls(self, calls: Calls) -> None:
        if len(calls.starts) and self._new_rows < MAX_CALLS + MAX_WAITING:
            self._new_calls.append(calls)
            self._new_rows += len(calls.starts)

    def add_work(self, device: int, timed: TimedRows) -> None:
        if self._new_rows >= MAX_CALLS + MAX_WAITING:
            self._unjoined += len(timed.rows) * self._has_ranges
        elif len(timed.rows):
            self._new_work.append((device, timed))
            self._new_rows += len(timed.rows)

    def add_ranges(self, rows: Rows, labels: Int64s) -> None:
        ranges = np.empty(len(rows), _RANGE)
        for name in ("start_ns", "end_ns", "thread"):
            ranges[name] = rows[name]
        ranges["slot"] = rows["slot"] % MAX_SLOTS
        ranges["label"] = labels
        self._ranges.add(ranges)
        self._has_ranges = True

    def join(self, is_last: bool = False) -> Iterator[tuple[int, Joined]]:
        """Call at each heartbeat. Work whose call has not come yet waits for a later one."""
        self._beat += 1
        for device, parts in self._take_work().items():
            work = joined_columns(parts)
            calls = self._calls.around(int(work.correlations.min()), int(work.correlations.max()))
            launches = last_positions(calls.correlations, work.correlations)
            durations_ns = work.durations_ns
            if launches.min() < 0:
                is_found = launches >= 0
                self._keep_waiting(device, rows_at(work, (~is_found).nonzero()[0]), is_last)
                durations_ns, launches = durations_ns[is_found], launches[is_found]
            if len(launches):
                yield device, self._label(_by_call(calls, launches, durations_ns))

    def take_unjoined(self) -> int:
        """How much work was given up on since the last call, its ranges unknown."""
        count, self._unjoined = self._unjoined, 0
        return count

    def _take_work(self) -> dict[int, list[_Work]]:
        """By device: what waited, and what is new."""
        new_calls, new_work = self._new_calls, self._new_work
        self._new_calls, self._new_work, self._new_rows = [], [], 0
        if not self._has_ranges:
            latest = (int(calls.correlations.max()) for calls in new_calls)
            self._last_before_ranges = max(latest, default=self._last_before_ranges)
            return {}
        self._calls.trim()
        for calls in new_calls:
            self._calls.add(Origins.of(calls))
        work, self._waiting = {device: [each] for device, each in self._waiting.items()}, {}
        for device, timed in new_work:
            beats = np.full(len(timed.rows), self._beat, np.int32)
            new = _Work(timed.rows["correlation"], timed.durations_ns, beats)
            work.setdefault(device, []).append(new)
        return work

    def _keep_waiting(self, device: int, work: _Work, is_last: bool) -> None:
        work = rows_at(work, work.correlations.astype(np.int64) > self._last_before_ranges)
        hopeful = (work.beats > self._beat - (0 if is_last else MAX_WAITING_BEATS)).nonzero()[0]
        room = MAX_WAITING - sum(len(each.beats) for each in self._waiting.values())
        hopeful = hopeful[max(0, len(hopeful) - room) :]
        self._unjoined += len(work.beats) - len(hopeful)
        if len(hopeful):
            self._waiting[device] = rows_at(work, hopeful)

    def _label(self, calls: _Launched) -> Joined:
        """Calls that follow each other between two edges of ranges are labelled as one."""
        times_ns, threads = calls.times_ns, calls.threads
        too_early = times_ns.searchsorted(self._ranges.forgotten, "right")
        self._unjoined += int(calls.counts[:too_early].sum()) if too_early else 0
        ranges = self._ranges.around(int(times_ns[0]), int(times_ns[-1]))
        begins = run_starts(threads)
        edges = times_ns.searchsorted(np.concatenate([ranges["start_ns"], ranges["end_ns"] + 1]))
        begins[edges[edges < len(begins)]] = True
        firsts = begins.nonzero()[0]
        counts = np.add.reduceat(calls.counts, firsts)
        durations_ns = np.add.reduceat(calls.durations_ns, firsts)
        labels = _labels_at(ranges, threads[firsts], times_ns[firsts])
        # A range inside another of the same name must not count the work twice.
        labels.sort(axis=1)
        applies = (labels != _NO_RANGE) & (counts > 0)[:, None]
        applies[:, 1:] &= labels[:, 1:] != labels[:, :-1]
        pieces = applies.nonzero()[0]
        return Joined(labels[applies], durations_ns[pieces], counts[pieces])


def _by_call(calls: Origins, launches: Positions, durations_ns: Int64s) -> _Launched:
    """In the order of their times. `launches` has the position of each piece of work's call."""
    first = launches.min()
    launches = launches - first
    counts = np.bincount(launches)
    sums_ns = np.zeros(len(counts), np.int64)
    np.add.at(sums_ns, launches, durations_ns)
    own = slice(first, first + len(counts))
    launched = _Launched(calls.threads[own], calls.times_ns[own], counts, sums_ns)
    if is_sorted(launched.times_ns):
        return launched
    return rows_at(launched, launched.times_ns.argsort(kind="stable"))


def _labels_at(ranges: Rows, threads: Uint32s, times_ns: Int64s) -> NDArray[np.int16]:
    """A row for each launch and a column for each slot: the label of the range that was open.

    A slot's ranges never overlap, but an open one comes many times: the longest counts.
    """
    labels = np.full((len(threads), int(ranges["slot"].max(initial=0)) + 1), _NO_RANGE, np.int16)
    places = ranges["thread"].astype(np.int64) * MAX_SLOTS + ranges["slot"]
    order = np.lexsort((ranges["end_ns"], ranges["start_ns"], places))
    ranges, places = ranges.take(order), places.take(order)
    starts, ends, names = ranges["start_ns"], ranges["end_ns"], ranges["label"]
    launches_by_thread = {thread: where for (thread,), where in groups(threads)}
    for first, end in pairwise([*run_starts(places).nonzero()[0].tolist(), len(places)]):
        thread, slot = divmod(int(places[first]), MAX_SLOTS)
        if (launches := launches_by_thread.get(thread)) is not None:
            own_ns = times_ns[launches]
            latest = starts[first:end].searchsorted(own_ns, "right") + (first - 1)
            inside = (latest >= first) & (own_ns <= ends[latest])
            labels[launches[inside], slot] = names[latest[inside]]
    return labels
