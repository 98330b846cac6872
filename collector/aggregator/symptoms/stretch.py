"""Looks closely at a few seconds of one GPU's work."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpucollect.collector.aggregator.arrays import joined_columns
from gpucollect.collector.aggregator.calls import Calls, Uint32s
from gpucollect.collector.aggregator.intervals import Spans, joined, union
from gpucollect.collector.aggregator.recent import RecentColumns
from gpucollect.collector.aggregator.shapes import ShapeTable
from gpucollect.collector.aggregator.steps.breakdown import break_down
from gpucollect.collector.aggregator.steps.inferred import Chunk, merged
from gpucollect.collector.aggregator.steps.sums import StepSums
from gpucollect.collector.aggregator.symptoms.gaps import Gaps, attribute
from gpucollect.collector.aggregator.symptoms.history import Tally
from gpucollect.collector.aggregator.symptoms.sparse import SparseShapes
from gpucollect.collector.aggregator.valid_rows import TimedRows
from gpucollect.collector.records import MAX_TIME_NS, Int64s

# A launch can cause a gap that begins just after it.
_CALLS_BEFORE_NS = 1_000_000


class _Work(NamedTuple):
    """Kernels, copies or memsets."""

    starts: Int64s
    ends: Int64s
    correlations: Uint32s


@dataclass
class Stretch:
    """`after_ns` is when the work before it ended. One that is skipped only counts its rows."""

    after_ns: int | None = None
    is_first: bool = False
    is_skipped: bool = False
    kernels: list[Chunk] = field(default_factory=list)
    work: list[_Work] = field(default_factory=list)
    rows: int = 0
    end_ns: int = 0

    def add(self, timed: TimedRows) -> None:
        self.rows += len(timed.rows)
        self.end_ns = max(self.end_ns, int(timed.spans.ends.max()))
        if not self.is_skipped:
            self.work.append(_Work(*timed.spans, timed.rows["correlation"].copy()))

    def first_call_ns(self) -> int:
        """Calls that ended earlier can be the cause of no gap that will be examined."""
        reached_ns = self.end_ns if self.is_skipped else 0
        return max(self.after_ns or 0, reached_ns) - _CALLS_BEFORE_NS


def examine(
    stretch: Stretch,
    calls: RecentColumns[Calls],
    shapes: ShapeTable,
    sparse: SparseShapes,
    steps: StepSums,
    is_last: bool,
) -> Tally:
    """Also adds the breakdown of the steps that lie in the stretch."""
    ids, spans, uploads = merged(stretch.kernels)
    gaps, busy = _gaps(stretch, np.sort(uploads))
    first_ns, last_ns = stretch.after_ns or int(busy.starts[0]), int(busy.ends[-1])
    tally = attribute(gaps, calls.around(first_ns - _CALLS_BEFORE_NS, MAX_TIME_NS), shapes.names)
    tally["examined_ns",] = max(0, last_ns - first_ns)
    tally["examined_idle_ns",] = gaps.spans.length_ns()
    if len(ids):
        tally.update(sparse.tally(ids, spans.ends - spans.starts))
    inside = steps.latest.starts >= (0 if stretch.is_first else first_ns)
    inside &= steps.latest.ends <= (MAX_TIME_NS if is_last else last_ns)
    if inside.any():
        computes = ~shapes.is_communication.take(ids)
        compute = union(Spans(spans.starts[computes], spans.ends[computes]))
        kernels = union(joined([compute, Spans(spans.starts[~computes], spans.ends[~computes])]))
        own = Spans(steps.latest.starts[inside], steps.latest.ends[inside])
        steps.add_breakdown(len(own.starts), break_down(own, compute, kernels, busy))
    return tally


def _gaps(stretch: Stretch, uploads: Int64s) -> tuple[Gaps, Spans]:
    """The gaps, and the union of the work around them."""
    starts, ends, correlations = joined_columns(stretch.work)
    order = starts.argsort(kind="stable")
    starts, reached = starts[order], np.maximum.accumulate(ends[order])
    firsts = np.append(0, (starts[1:] > reached[:-1]).nonzero()[0] + 1)
    busy = Spans(starts[firsts], np.append(reached[firsts[1:] - 1], reached[-1]))
    idle_from = np.append(stretch.after_ns or starts[0], busy.ends[:-1])
    idle_from = np.maximum(idle_from, idle_from[0])
    is_gap = busy.starts > idle_from
    spans = Spans(idle_from[is_gap], busy.starts[is_gap])
    return Gaps(spans, correlations[order[firsts[is_gap]]], uploads), busy
