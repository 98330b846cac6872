"""Times marked steps to the end of their GPU work, which the host's ranges can run far ahead of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.records import Int64s
from gpucollect.replay.analysis.critical_path.timeline import Timeline
from gpucollect.replay.analysis.launches import busy_ns
from gpucollect.replay.analysis.step_records import Span

MAX_LAG = 0.02
"""The two medians differ by about this much where the host does wait for the GPU."""


@dataclass(frozen=True)
class Pace:
    """Of one GPU's steps."""

    rank: int | None
    range_median_ns: int
    median_ns: int
    parts_ns: tuple[int, ...]
    """The mean step as compute, exposed communication, copies and idle time."""

    @property
    def lags(self) -> bool:
        return self.median_ns > self.range_median_ns * (1 + MAX_LAG)


def paces(line: Timeline, rank: int | None, spans: Sequence[Span]) -> Iterator[Pace]:
    lengths_ns, is_own = _lengths(line, spans)
    on_host_ns = [end_ns - start_ns for start_ns, end_ns in spans]
    medians_ns = round(np.median(on_host_ns)), round(np.median(lengths_ns))
    for device in np.unique(line.work["device"][is_own]):
        own = is_own & (line.work["device"] == device)
        layers = (own & line.is_kernel & ~line.is_communication, own & line.is_kernel, own)
        layers_ns = [busy_ns(line.work[each]) for each in layers]
        parts_ns = np.diff([0, *layers_ns, max(layers_ns[-1], int(lengths_ns.sum()))])
        yield Pace(rank, *medians_ns, tuple(round(each / len(spans)) for each in parts_ns.tolist()))


def _lengths(line: Timeline, spans: Sequence[Span]) -> tuple[Int64s, NDArray[np.bool_]]:
    """Each step as the critical path bounds it, and which operations any of them launched."""
    lengths_ns, is_own = [], np.zeros(len(line.work), bool)
    for span in spans:
        start_ns, end_ns = line.with_its_work(span)
        lengths_ns.append(end_ns - start_ns)
        is_own |= line.launched_in(span)
    return np.array(lengths_ns), is_own
