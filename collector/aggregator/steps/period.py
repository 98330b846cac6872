"""Finds the period of a kernel sequence: the rarest kernel that cuts it into alike pieces."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpucollect.collector.aggregator.arrays import median
from gpucollect.collector.records import UNNAMED, Int64s

MIN_PIECES = 2
MIN_PIECES_WITH_UPLOADS = 5
MORE_THAN_LAYERS = 200
LENGTH_TOLERANCE = 0.1

_MIN_ALIKE = 0.75
_MIN_COVERED = 2 / 3
_MAX_REORDERED = 0.3
_MAX_CHORE = 0.02
_MAX_COUNTS = 12
_NAMES_PER_COUNT = 3
_MAX_RIVALS = 32
_COMPARED_PAIRS = 4
_TRIGRAM_BINS = 4093


@dataclass(frozen=True)
class Sequence:
    """Compute kernels in the order of their starts, and when copies from the host began."""

    ids: Int64s
    starts: Int64s
    durations_ns: Int64s
    uploads: Int64s


@dataclass(frozen=True)
class Period:
    """`anchor` runs once in a step of `length` kernels."""

    anchor: int
    length: float
    has_uploads: bool


@dataclass(frozen=True)
class _Cut:
    period: Period
    step_ns: float
    foreign_ns: int
    """The time of the kernels between the first and last cut that most pieces lack."""


def find_period(sequence: Sequence) -> Period | None:
    """None unless it is clear that the pieces are steps, and not the layers of one."""
    counts = np.bincount(sequence.ids, minlength=1)
    counts[UNNAMED] = 0
    best: _Cut | None = None
    for count in np.unique(counts[counts > MIN_PIECES])[:_MAX_COUNTS].tolist():
        if best and (not len(sequence.uploads) or count > len(sequence.uploads) + 1):
            break
        anchors = (counts == count).nonzero()[0]
        cuts = (
            _cut(sequence, anchor, len(counts)) for anchor in anchors[:_NAMES_PER_COUNT].tolist()
        )
        cut = next((each for each in cuts if each), None)
        if cut and (best is None or _is_chore(best, cut, sequence)):
            best = cut
    return _steadiest(sequence, counts, best.period) if best else None


def _is_chore(coarse: _Cut, fine: _Cut, sequence: Sequence) -> bool:
    """Whether the longer period only adds a trifle, such as logging every tenth step."""
    repeats = len(sequence.ids) / coarse.period.length
    is_finer = fine.period.length < coarse.period.length * (1 - 2 * LENGTH_TOLERANCE)
    is_trifle = fine.foreign_ns / repeats < _MAX_CHORE * fine.step_ns
    return is_finer and fine.period.has_uploads and is_trifle


def _cut(sequence: Sequence, anchor: int, names: int) -> _Cut | None:
    ids = sequence.ids
    places = (ids == anchor).nonzero()[0]
    lengths = np.diff(places)
    length = median(lengths)
    alike = np.abs(lengths - length) <= length * LENGTH_TOLERANCE
    pieces = int(alike.sum())
    if pieces < max(MIN_PIECES, _MIN_ALIKE * len(lengths)):
        return None
    inner = slice(places[0], places[-1])
    is_regular = np.bincount(ids[inner], minlength=names) > len(lengths) / 2
    if is_regular.sum() < 2 or not _in_same_order(ids, places, alike):
        return None
    is_foreign = (~is_regular).take(ids)
    times_ns = sequence.starts[places]
    has_uploads = bool(np.diff(sequence.uploads.searchsorted(times_ns))[alike].all())
    # Layers have other kernels before and after them; a cut-off step has only its own.
    edge = max(places[0], len(ids) - places[-1])
    is_whole = alike.all() and edge <= length * (1 + LENGTH_TOLERANCE) and not is_foreign.any()
    enough = MIN_PIECES_WITH_UPLOADS if has_uploads else MORE_THAN_LAYERS
    dominates = pieces >= enough and (pieces + 1) * length >= _MIN_COVERED * len(ids)
    if not is_whole and not dominates:
        return None
    foreign_ns = int(sequence.durations_ns[inner][is_foreign[inner]].sum())
    return _Cut(Period(anchor, length, has_uploads), median(np.diff(times_ns)), foreign_ns)


def _in_same_order(ids: Int64s, places: Int64s, alike: NDArray[np.bool_]) -> bool:
    """By runs of three kernels, since streams that run at once shuffle a step a little."""
    chosen = alike.nonzero()[0]
    chosen = chosen[:: max(1, len(chosen) // _COMPARED_PAIRS)]
    pieces = (ids[places[each] : places[each + 1] + 1] for each in chosen.tolist())
    hashes = ((each[:-2] * 1_000_003 + each[1:-1]) * 8191 + each[2:] for each in pieces)
    counts = np.array([np.bincount(h % _TRIGRAM_BINS, minlength=_TRIGRAM_BINS) for h in hashes])
    differing = np.abs(np.diff(counts, axis=0)).sum()
    return bool(differing <= _MAX_REORDERED * (counts[1:].sum() + counts[:-1].sum()))


def _steadiest(sequence: Sequence, counts: Int64s, period: Period) -> Period:
    """Of the kernels that run once a step, the one whose median interval is the middle one."""
    rivals = (counts == counts[period.anchor]).nonzero()[0]
    rivals = rivals[:: len(rivals) // _MAX_RIVALS + 1]
    is_rival = np.zeros(len(counts), bool)
    is_rival[rivals] = True
    all_places = is_rival.take(sequence.ids).nonzero()[0]
    all_places = all_places[sequence.ids[all_places].argsort(kind="stable")]
    medians = []
    for anchor, places in zip(rivals.tolist(), all_places.reshape(len(rivals), -1), strict=True):
        alike = np.abs(np.diff(places) - period.length) <= period.length * LENGTH_TOLERANCE
        if alike.mean() >= _MIN_ALIKE:
            medians.append((median(np.diff(sequence.starts[places])), anchor))
    anchor = sorted(medians)[len(medians) // 2][1] if medians else period.anchor
    return Period(anchor, period.length, period.has_uploads)
