"""Follows one stream for steps and symptoms, and decides which of its work gets a close look."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from gpucollect.collector.aggregator.calls import Calls, recent_calls
from gpucollect.collector.aggregator.intervals import NO_SPANS, Spans
from gpucollect.collector.aggregator.ledger import Ledger
from gpucollect.collector.aggregator.recent import RecentColumns
from gpucollect.collector.aggregator.runs import WorkSums
from gpucollect.collector.aggregator.shapes import ShapeTable
from gpucollect.collector.aggregator.steps.inferred import Chunk, InferredSteps, merged
from gpucollect.collector.aggregator.steps.marked import MarkedSteps
from gpucollect.collector.aggregator.symptoms.sparse import SparseShapes
from gpucollect.collector.aggregator.symptoms.stretch import Stretch, examine
from gpucollect.collector.aggregator.symptoms.totals import loss_totals, work_totals
from gpucollect.collector.aggregator.valid_rows import TimedRows
from gpucollect.collector.messages import Heartbeat, Limits
from gpucollect.collector.records import MAX_TIME_NS, Direction, Kind, Rows

ROUND_NS = 2 * 10**9
MAX_STRETCH_NS = 30 * 10**9
STEPS_PER_STRETCH = 4
MAX_STRETCH_ROWS = 1 << 17
FIRST_ROWS = 1 << 15
ROWS_PER_SECOND = 500
MAX_UNEXAMINED_S = 40

_MAX_PARTS = 1024
_NO_SHAPES = np.empty(0, np.uint32)
_NO_TIMES = np.empty(0, np.int64)


class _LaneWatch:
    def __init__(self, sums: WorkSums, limits: Limits, shapes: ShapeTable, is_file: bool) -> None:
        self.sums = sums
        self.stretch = Stretch(is_first=True)
        self._sparse = SparseShapes(shapes, limits)
        self._shapes = shapes
        self._is_file = is_file
        self._inferred = InferredSteps(shapes, sums.steps, is_file)
        self._new: list[Chunk] = []
        self._age_ns = 0
        self._credit = float(FIRST_ROWS)

    def add(self, kind: Kind, timed: TimedRows) -> None:
        self.stretch.add(timed)
        if self.stretch.is_skipped and self.sums.steps.range_name is not None:
            return
        if kind in (Kind.KERNEL, Kind.TIMED_KERNEL):
            self._new.append(Chunk(self._shapes.ids_of(timed.rows), timed.spans, _NO_TIMES))
        elif kind == Kind.MEMCPY:
            uploads = timed.spans.starts[timed.rows["direction"] == Direction.H2D.value]
            self._new.append(Chunk(_NO_SHAPES, NO_SPANS, uploads))

    def count_steps(self, name: str | None, marked: Spans, is_last: bool) -> None:
        chunk = merged(self._new)
        self._new = []
        if not self.stretch.is_skipped and (len(chunk.shapes) or len(chunk.uploads)):
            self.stretch.kernels.append(chunk)
        steps = self.sums.steps
        if name is not None:
            if steps.range_name != name:
                steps.restart(name)
            steps.add(marked)
        elif steps.range_name is None:
            self._inferred.add(chunk, is_last)

    def is_due(self, passed_ns: int) -> bool:
        self._age_ns += passed_ns
        self._credit = min(self._credit + ROWS_PER_SECOND * passed_ns / 1e9, FIRST_ROWS)
        wanted_ns = STEPS_PER_STRETCH * self.sums.steps.last_ns()
        wanted_ns = MAX_STRETCH_NS if self._is_file else min(wanted_ns, MAX_STRETCH_NS)
        return self._age_ns >= max(wanted_ns, ROUND_NS)

    def has_room(self, rows: int) -> bool:
        return self.stretch.rows + rows <= MAX_STRETCH_ROWS and len(self.stretch.work) < _MAX_PARTS

    def close(self, calls: RecentColumns[Calls], is_last: bool = False) -> None:
        """Whether a stretch is examined depends on those before it, never on what it holds."""
        stretch, age_ns, self._age_ns = self.stretch, self._age_ns, 0
        if not stretch.rows:
            return
        if not stretch.is_skipped:
            found = examine(stretch, calls, self._shapes, self._sparse, self.sums.steps, is_last)
            self.sums.symptoms.add(found)
            self._credit = max(self._credit - stretch.rows, -ROWS_PER_SECOND * MAX_UNEXAMINED_S)
        self.stretch = Stretch(stretch.end_ns, is_skipped=self._lacks_credit(age_ns))

    def _lacks_credit(self, after_ns: int) -> bool:
        return not self._is_file and self._credit + ROWS_PER_SECOND * after_ns / 1e9 <= 0

    def interrupt(self) -> None:
        self._inferred.interrupt()
        self._new = []
        self.stretch, self._age_ns = Stretch(is_skipped=self._lacks_credit(ROUND_NS)), 0


class Watch:
    """Works in rounds of record time, so that a heartbeat costs next to nothing."""

    def __init__(self, shapes: ShapeTable, is_file: bool) -> None:
        self._shapes = shapes
        self._is_file = is_file
        self._lanes: dict[WorkSums, _LaneWatch] = {}
        self._marked = MarkedSteps()
        self._calls = recent_calls("ends", 2 * MAX_STRETCH_ROWS)
        self._range_rows = 0
        self._round_ns: int | None = None
        self._losses = 0
        self._has_lost = False

    def add_work(self, sums: WorkSums, limits: Limits, work: Mapping[Kind, TimedRows]) -> None:
        if sums not in self._lanes:
            self._lanes[sums] = _LaneWatch(sums, limits, self._shapes, self._is_file)
        lane = self._lanes[sums]
        if not lane.has_room(sum(len(timed.rows) for timed in work.values())):
            self._round(0, closes=[sums])
        for kind, timed in work.items():
            if kind == Kind.MIGRATION:
                sums.symptoms.add_migrations(timed.rows)
            else:
                lane.add(kind, timed)

    def add_calls(self, calls: Calls) -> None:
        self._forget_calls()
        self._calls.trim()
        self._calls.add(calls)

    def add_ranges(self, rows: Rows) -> None:
        self._marked.add(rows, self._shapes.names)
        self._range_rows += len(rows)
        if self._range_rows >= MAX_STRETCH_ROWS:
            self._round(0)

    def note_losses(self, ledger: Ledger) -> bool:
        """Call as each heartbeat comes. Returns whether the round that it joins lacks records."""
        losses = ledger.lost.total() + ledger.unknown_losses
        self._has_lost |= losses > self._losses
        self._losses = losses
        return self._has_lost

    def beat(self, now_ns: int, heartbeat: Heartbeat, ledger: Ledger) -> None:
        if self._round_ns is None or now_ns < self._round_ns:
            self._round_ns = now_ns
        if self._has_lost:
            # Missing work would read as idle time, and a missing range as a step twice as long.
            self._marked.take(is_last=False)
            self._interrupt()
            self._has_lost = False
        if heartbeat.paused_ns or heartbeat.down:
            self._round(0, closes=self._lanes)
            self._interrupt()
        if now_ns - self._round_ns >= ROUND_NS:
            self._round(now_ns - self._round_ns)
            self._round_ns = now_ns
            ledger.history.mark(now_ns, partial(loss_totals, ledger))
            for sums in self._lanes:
                sums.symptoms.history.mark(now_ns, partial(work_totals, sums))

    def finish(self) -> None:
        self._round(0, closes=self._lanes, is_last=True)
        self._interrupt()
        self._lanes.clear()
        self._calls.forget_below(MAX_TIME_NS)
        self._losses = 0

    def _round(
        self, passed_ns: int, closes: Collection[WorkSums] = (), is_last: bool = False
    ) -> None:
        name = self._marked.name
        marked = NO_SPANS if name is None else self._marked.take(is_last)
        self._range_rows = 0
        for lane in self._lanes.values():
            lane.count_steps(name, marked, is_last)
            if lane.is_due(passed_ns) or lane.sums in closes:
                lane.close(self._calls, is_last)
        self._forget_calls()

    def _forget_calls(self) -> None:
        needed_ns = min((each.stretch.first_call_ns() for each in self._lanes.values()), default=0)
        self._calls.forget_below(needed_ns)

    def _interrupt(self) -> None:
        self._marked.interrupt()
        for lane in self._lanes.values():
            lane.interrupt()
