"""Finds the NVTX ranges of GPU work: those open on the launching thread during the launch call.

The three records come in any order, except that a heartbeat follows the ranges of earlier calls.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.arrays import (
    groups,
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
_RANGE = np.dtype([(name, "<i8") for name in ("start_ns", "end_ns", "thread", "slot", "label")])


def starts_no_work(call: str) -> bool:
    """Such calls are most of another tool's trace, and need not be remembered."""
    return bool(_STARTS_NO_WORK.search(call))


class Joined(NamedTuple):
    """Sums over pieces of work, under each label that they ran under. A label may come again."""

    devices: NDArray[np.uint16]
    labels: NDArray[np.int16]
    counts: Int64s
    durations_ns: Int64s


class _Work(NamedTuple):
    correlations: Uint32s
    durations_ns: Int64s
    devices: NDArray[np.uint16]
    beats: NDArray[np.int32]


_NO_WORK = _Work._make(np.empty(0, code) for code in ("u4", "i8", "u2", "i4"))


class RangeJoin:
    """Of one stream. Until its first range it keeps nothing beyond the next heartbeat."""

    def __init__(self) -> None:
        self._calls = recent_origins(MAX_CALLS)
        self._ranges = RecentRows(_RANGE, MAX_RANGES)
        self._has_ranges = False
        self._new_calls: list[Calls] = []
        self._new_work: list[tuple[int, TimedRows]] = []
        self._new_rows = 0
        self._waiting = _NO_WORK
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

    def join(self, is_last: bool = False) -> Joined | None:
        """Call at each heartbeat. Work whose call has not come yet waits for a later one."""
        self._beat += 1
        work = self._take_new()
        if not len(work.correlations):
            return None
        calls = self._calls.around(int(work.correlations.min()), int(work.correlations.max()))
        launches = last_positions(calls.correlations, work.correlations)
        self._waiting = _NO_WORK
        if launches.min() < 0:
            is_found = launches >= 0
            self._keep_waiting(rows_at(work, (~is_found).nonzero()[0]), is_last)
            work, launches = rows_at(work, is_found), launches[is_found]
        if not len(launches):
            return None
        return self._join_launches(
            work, calls.threads.take(launches), calls.times_ns.take(launches)
        )

    def take_unjoined(self) -> int:
        """How much work was given up on since the last call, its ranges unknown."""
        count, self._unjoined = self._unjoined, 0
        return count

    def _take_new(self) -> _Work:
        new_calls, new_work = self._new_calls, self._new_work
        self._new_calls, self._new_work, self._new_rows = [], [], 0
        if not self._has_ranges:
            latest = (int(calls.correlations.max()) for calls in new_calls)
            self._last_before_ranges = max(latest, default=self._last_before_ranges)
            return self._waiting
        self._calls.trim()
        for calls in new_calls:
            self._calls.add(Origins.of(calls))
        parts = [self._waiting, *(self._work_of(*each) for each in new_work)]
        return joined_columns(parts)

    def _work_of(self, device: int, timed: TimedRows) -> _Work:
        devices = np.full(len(timed.rows), device, np.uint16)
        beats = np.full(len(timed.rows), self._beat, np.int32)
        return _Work(timed.rows["correlation"], timed.durations_ns, devices, beats)

    def _keep_waiting(self, work: _Work, is_last: bool) -> None:
        work = rows_at(work, work.correlations.astype(np.int64) > self._last_before_ranges)
        hopeful = rows_at(work, work.beats > self._beat - (0 if is_last else MAX_WAITING_BEATS))
        self._waiting = rows_at(hopeful, slice(-MAX_WAITING, None))
        self._unjoined += len(work.beats) - len(self._waiting.beats)

    def _join_launches(self, work: _Work, threads: Uint32s, times_ns: Int64s) -> Joined:
        """Launches that follow each other between two edges of ranges are labelled as one."""
        order = times_ns.argsort(kind="stable")
        times_ns, threads, devices = times_ns[order], threads[order], work.devices[order]
        self._unjoined += int(times_ns.searchsorted(self._ranges.forgotten, "right"))
        ranges = self._ranges.around(int(times_ns[0]), int(times_ns[-1]))
        begins = run_starts(threads, devices)
        edges = times_ns.searchsorted(np.concatenate([ranges["start_ns"], ranges["end_ns"] + 1]))
        begins[edges[edges < len(begins)]] = True
        firsts = begins.nonzero()[0]
        counts = np.append(firsts[1:], len(order)) - firsts
        durations_ns = np.add.reduceat(work.durations_ns.take(order), firsts)
        labels = _labels_at(ranges, threads[firsts], times_ns[firsts])
        # A range inside another of the same name must not count the work twice.
        labels.sort(axis=1)
        applies = labels != _NO_RANGE
        applies[:, 1:] &= labels[:, 1:] != labels[:, :-1]
        pieces = applies.nonzero()[0]
        devices = devices[firsts[pieces]]
        return Joined(devices, labels[applies], counts[pieces], durations_ns[pieces])


def _labels_at(ranges: Rows, threads: Uint32s, times_ns: Int64s) -> NDArray[np.int16]:
    """A row for each launch and a column for each slot: the label of the range that was open.

    A slot's ranges never overlap, but an open one comes many times: the longest counts.
    """
    labels = np.full((len(threads), int(ranges["slot"].max(initial=0)) + 1), _NO_RANGE, np.int16)
    places = ranges["thread"] * MAX_SLOTS + ranges["slot"]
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
