"""Exact unions of time spans."""

from collections import deque
from typing import NamedTuple

import numpy as np

from gpucollect.collector.records import Int64s

_MAX_OFFSET_NS = (1 << 32) - 1


class Spans(NamedTuple):
    """Parallel arrays of starts and ends, in nanoseconds."""

    starts: Int64s
    ends: Int64s

    def length_ns(self) -> int:
        return int((self.ends - self.starts).sum()) if len(self.starts) else 0

    def cut(self, time_ns: int) -> tuple["Spans", "Spans"]:
        """The parts of a union that lie before and after a time."""
        begun = int(self.starts.searchsorted(time_ns))
        ended = int(self.ends.searchsorted(time_ns, "right"))
        ends, starts = self.ends[:begun], self.starts[ended:]
        if ended < begun:
            ends, starts = ends.copy(), starts.copy()
            ends[-1] = starts[0] = time_ns
        return Spans(self.starts[:begun], ends), Spans(starts, self.ends[ended:])


NO_SPANS = Spans(np.empty(0, np.int64), np.empty(0, np.int64))


def joined(parts: list[Spans]) -> Spans:
    parts = [part for part in parts if len(part.starts)]
    if len(parts) <= 1:
        return parts[0] if parts else NO_SPANS
    starts = np.concatenate([part.starts for part in parts])
    return Spans(starts, np.concatenate([part.ends for part in parts]))


def union(spans: Spans) -> Spans:
    """The same time, as spans that are in order and do not overlap."""
    starts, ends = spans
    if len(starts) < 2 or not np.count_nonzero(starts[1:] < ends[:-1]):
        return spans
    # Starts and ends may be sorted apart: a gap is where as many spans have ended as begun.
    # The stable sort merges runs, and records come in long runs.
    starts = np.sort(starts, kind="stable")
    ends = np.sort(ends, kind="stable")
    edges = np.empty(len(starts) + 1, bool)
    edges[0] = edges[-1] = True
    np.greater(starts[1:], ends[:-1], out=edges[1:-1])
    return Spans(starts[edges[:-1]], ends[edges[1:]])


class _Chunk:
    """A union. Those that are only kept in case a record is late take half the room."""

    __slots__ = ("_is_shrunk", "_spans", "count", "first_ns", "last_ns")

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._is_shrunk = False
        self.count = len(spans.starts)
        self.first_ns, self.last_ns = int(spans.starts[0]), int(spans.ends[-1])

    def shrink(self) -> None:
        """To offsets from its start. Always a copy, which lets go of any longer array."""
        if not self._is_shrunk:
            layout = np.uint32 if self.last_ns - self.first_ns <= _MAX_OFFSET_NS else np.int64
            offsets = np.empty((2, self.count), layout)
            for times_ns, row in zip(self._spans, offsets, strict=True):
                np.subtract(times_ns, self.first_ns, out=row, casting="unsafe")
            self._spans, self._is_shrunk = Spans(*offsets), True

    def spans(self) -> Spans:
        if not self._is_shrunk:
            return self._spans
        starts, ends = (np.add(each, self.first_ns, dtype=np.int64) for each in self._spans)
        return Spans(starts, ends)


class IntervalSet:
    """A growing union, kept in chunks so that adding recent spans touches only its tail."""

    def __init__(self) -> None:
        self._chunks: deque[_Chunk] = deque()

    def __len__(self) -> int:
        return sum([chunk.count for chunk in self._chunks])

    def add(self, spans: Spans) -> int:
        """Adds a union, and returns the time that it newly covers."""
        if not len(spans.starts):
            return 0
        tail = self._take_after(int(spans.starts[0]))
        merged = union(joined([tail, spans])) if len(tail.starts) else spans
        if self._chunks:
            self._chunks[-1].shrink()
        self._chunks.append(_Chunk(merged))
        return merged.length_ns() - tail.length_ns()

    def take_before(self, time_ns: int) -> Spans:
        taken = []
        while self._chunks and self._chunks[0].first_ns < time_ns:
            before, after = self._chunks.popleft().spans().cut(time_ns)
            taken.append(before)
            if len(after.starts):
                self._chunks.appendleft(_Chunk(after))
                break
        return joined(taken)

    def start_of_last(self, count: int) -> int:
        """A time after which the latest `count` spans lie; 0 if there are no more than that."""
        for chunk in reversed(self._chunks):
            if count < chunk.count:
                return int(chunk.spans().ends[-count - 1])
            count -= chunk.count
        return 0

    def _take_after(self, time_ns: int) -> Spans:
        taken = []
        while self._chunks and self._chunks[-1].last_ns > time_ns:
            starts, ends = self._chunks.pop().spans()
            kept = int(ends.searchsorted(time_ns, "right"))
            taken.append(Spans(starts[kept:], ends[kept:]))
            if kept:
                self._chunks.append(_Chunk(Spans(starts[:kept], ends[:kept])))
        return joined(taken[::-1])
