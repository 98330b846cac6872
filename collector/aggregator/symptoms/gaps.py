"""Says why a GPU was idle, from what the host did about the work that ended each gap."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.arrays import last_positions, rows_at, sums_by_id
from gpucollect.collector.aggregator.calls import Calls, Uint32s
from gpucollect.collector.aggregator.intervals import Spans
from gpucollect.collector.aggregator.symptoms.history import Tally
from gpucollect.collector.findings.evidence import Wait
from gpucollect.collector.kernels.short_names import short_name
from gpucollect.collector.records import Int64s

MIN_STALL_NS = 1_000_000
MAX_LAUNCH_GAP_NS = 2_000_000
MIN_BLOCKED_NS = 20_000

_LAUNCH_LATENCY_NS = 15_000
_UPLOAD_WITHIN_NS = 1_000_000
_BLOCKS = re.compile(r"(?:cuda|cu|hip)(?:\w*Synchronize|Memcpy|(?:Mem)?Free(?!Async))")
_ALLOCATES = re.compile(r"(?:cuda|cu|hip)\w*(?:Malloc|Alloc|Free|HostRegister|ModuleLoad)")
_LAUNCHES_GRAPH = re.compile(r"(?:cuda|cu|hip)GraphLaunch")


class _Role(IntEnum):
    BLOCKS = 1
    ALLOCATES = 2
    LAUNCHES_GRAPH = 4


@dataclass(frozen=True)
class Gaps:
    """Idle time in order, the correlation of the work after each gap, and sorted upload starts."""

    spans: Spans
    correlations: Uint32s
    uploads: Int64s


def attribute(gaps: Gaps, calls: Calls, names: Mapping[int, str]) -> Tally:
    """A gap whose work was launched in time, or by a call that is unknown, has no cause."""
    tally = Tally()
    if not len(calls.starts) or not len(gaps.correlations):
        return tally
    launches = last_positions(calls.correlations, gaps.correlations)
    launched_ns, is_known = calls.starts.take(launches), (launches >= 0) & (gaps.correlations != 0)
    starts, ends = gaps.spans
    is_late = is_known & (launched_ns > starts - _LAUNCH_LATENCY_NS) & (launched_ns <= ends)
    name_ids = calls.names.astype(np.intp)
    roles = _roles(name_ids, names)
    # Some drivers do not record the kernels of a graph: the GPU was not idle.
    graphs_ns = np.sort(calls.starts[roles & _Role.LAUNCHES_GRAPH.value > 0])
    if len(graphs_ns):
        is_late &= graphs_ns.searchsorted(launched_ns) <= graphs_ns.searchsorted(starts)
    late = is_late.nonzero()[0]
    starts, ends, launched_ns = starts.take(late), ends.take(late), launched_ns.take(late)
    lengths_ns = ends - starts
    away_ns = launched_ns - starts
    is_input = away_ns >= MIN_STALL_NS
    long = is_input.nonzero()[0]
    allocations = rows_at(calls, (roles & _Role.ALLOCATES.value > 0).nonzero()[0])
    is_input[long] = _ends_in_upload(ends[long], gaps.uploads) & (
        _time_in(allocations, starts[long], launched_ns[long]) < away_ns[long] / 2
    )
    _add(tally, Wait.INPUT, "", away_ns[is_input])
    blocking = (roles & _Role.BLOCKS.value > 0).nonzero()[0]
    blocked_ns, blockers = _blocked(rows_at(calls, blocking), starts, launched_ns)
    is_sync = ~is_input & (blocked_ns >= MIN_BLOCKED_NS)
    # A host that had not waited would have been ahead by no more than it waited.
    lost_ns = np.minimum(lengths_ns, blocked_ns)[is_sync]
    blocker_ids = name_ids[blocking[blockers[is_sync]]]
    for each in np.unique(blocker_ids).tolist():
        _add(tally, Wait.SYNC, short_name(names[each]), lost_ns[blocker_ids == each])
    is_launch = ~is_input & ~is_sync & (lengths_ns <= MAX_LAUNCH_GAP_NS)
    tally["waits", Wait.LAUNCH, "", 0] = int(is_launch.sum())
    tally["wait_ns", Wait.LAUNCH, "", 0] = int(lengths_ns[is_launch].sum())
    return tally


def _roles(name_ids: Int64s, names: Mapping[int, str]) -> NDArray[np.uint8]:
    present = np.bincount(name_ids).nonzero()[0]
    table = np.zeros(present[-1] + 1, np.uint8)
    table[present] = [_role(names.get(each, "")[:128]) for each in present.tolist()]
    return table.take(name_ids)


@lru_cache(maxsize=1024)
def _role(name: str) -> int:
    patterns = (_BLOCKS, _ALLOCATES, _LAUNCHES_GRAPH)
    roles = (_Role.BLOCKS, _Role.ALLOCATES, _Role.LAUNCHES_GRAPH)
    return sum(role for role, pattern in zip(roles, patterns, strict=True) if pattern.match(name))


def _ends_in_upload(ends: Int64s, uploads: Int64s) -> NDArray[np.bool_]:
    return uploads.searchsorted(ends + _UPLOAD_WITHIN_NS) > uploads.searchsorted(ends)


def _time_in(calls: Calls, starts: Int64s, ends: Int64s) -> Int64s:
    """The time of the calls that ended in each interval."""
    order = calls.ends.argsort()
    ended_ns = calls.ends[order]
    running_ns = np.append(0, (ended_ns - calls.starts[order]).cumsum())
    before_ns: Int64s = running_ns[ended_ns.searchsorted(starts)]
    until_ns: Int64s = running_ns[ended_ns.searchsorted(ends)]
    return until_ns - before_ns


def _blocked(calls: Calls, starts: Int64s, launched_ns: Int64s) -> tuple[Int64s, Int64s]:
    """For each gap, the longest wait for the GPU that ended in it, and the call that waited."""
    blocked_ns, blockers = np.zeros((2, len(starts)), np.int64)
    if len(starts):
        gaps = starts.searchsorted(calls.ends, "right") - 1
        ended = ((gaps >= 0) & (calls.ends <= launched_ns[gaps])).nonzero()[0]
        waited_ns = starts[gaps[ended]] - calls.starts[ended]
        np.maximum.at(blocked_ns, gaps[ended], waited_ns)
        longest = ended[waited_ns == blocked_ns[gaps[ended]]]
        blockers[gaps[longest]] = longest
    return blocked_ns, blockers


def _add(tally: Tally, wait: Wait, call: str, lengths_ns: Int64s) -> None:
    """By size, in powers of two, so that a pause that came once can be told from a habit."""
    sizes = np.frexp(lengths_ns)[1]
    for size, count, total_ns in zip(*sums_by_id(sizes, lengths_ns), strict=True):
        tally["waits", wait, call, int(size)] += int(count)
        tally["wait_ns", wait, call, int(size)] += int(total_ns)
