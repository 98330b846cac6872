"""Finds the recordings behind the paths that a user gives, and tells their formats by content."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpucollect.collector.errors import GpucollectError, Notify, os_reason
from gpucollect.collector.messages import MAX_LABEL_LENGTH
from gpucollect.collector.text import encodable
from gpucollect.replay.readers.advice import advice_for
from gpucollect.replay.readers.capture import CAPTURE
from gpucollect.replay.readers.chrome import CHROME
from gpucollect.replay.readers.comscribe import COMSCRIBE
from gpucollect.replay.readers.files import open_content
from gpucollect.replay.readers.kineto.reader import KINETO
from gpucollect.replay.readers.listing import files_in, listed, refuse_special_file
from gpucollect.replay.readers.nccl_log.reader import NCCL_LOG
from gpucollect.replay.readers.profiles import PROFILER_CSV, PROFILER_DATABASE
from gpucollect.replay.readers.rccl import RCCL
from gpucollect.replay.readers.repeats import refuse_overlap, without_repeats
from gpucollect.replay.recording import Format, Recording

FORMATS = (CAPTURE, CHROME, PROFILER_DATABASE, KINETO, RCCL, PROFILER_CSV, COMSCRIBE, NCCL_LOG)
"""Asked in this order, which is also from richer to poorer. NCCL's log is searched for far
into a file, so it comes last."""

_KNOWN = (
    "gpucollect capture or PyTorch profiler trace, nor from nvprof, Nsight Systems, NCCL or RCCL"
)
_TRACE_SUFFIXES = (".gz", ".json", ".trace", ".pt", ".gpucap", ".sqlite", ".nvvp")
_SUFFIXES = (*_TRACE_SUFFIXES, ".csv", ".nvprof")


def open_recordings(paths: Sequence[Path], notify: Notify) -> list[Recording]:
    """A folder means the recordings directly in it. A file given twice is read once."""
    if not paths:
        raise GpucollectError("no recording was given")
    found: dict[Path, tuple[Path, Format]] = {}
    for path in paths:
        for file, file_format in _in_folder(path, notify) if path.is_dir() else [_named(path)]:
            found.setdefault(file.resolve(), (file, file_format))
    groups = []
    for read in dict.fromkeys(each.read for each in FORMATS):
        files = [file for file, its_format in found.values() if its_format.read == read]
        try:
            groups += [(files, read(files, _run_name(paths), notify))] if files else []
        except MemoryError:
            raise GpucollectError(f"{paths[0]}: its records do not fit in memory") from None
    recordings = without_repeats(groups, notify)
    # Only our own formats can be cuts.
    if any(each in (CAPTURE, CHROME) for _, each in found.values()):
        refuse_overlap(groups, recordings)
    return recordings


def refuse_to_replace_recording(output: Path | None) -> None:
    """A slip of the hand after `-o` or `--textfile` must not cost a recording."""
    if output is not None and output.is_file() and output.stat().st_size:
        file_format = _format_of(output)
        if file_format is not None or advice_for(output):
            name = file_format.name if file_format else "profiler's file"
            raise GpucollectError(f"{output}: is a {name}, so it is not overwritten")


def _named(path: Path) -> tuple[Path, Format]:
    refuse_special_file(path)
    file_format = _format_of(path)
    if file_format is None:
        raise GpucollectError(f"{path}: {advice_for(path) or f'not a {_KNOWN}'}")
    return path, file_format


def _in_folder(folder: Path, notify: Notify) -> list[tuple[Path, Format]]:
    files = files_in(folder)
    try:
        # An empty trace is a rank that is missing from the result, so it is not passed over.
        wanted = [each for each in files if each.stat().st_size or each.suffix in _TRACE_SUFFIXES]
    except OSError as error:
        raise GpucollectError(f"{folder}: {os_reason(error)}") from error
    found = {file: file_format for file in wanted if (file_format := _format_of(file))}
    advised = {file: text for file in wanted if file not in found and (text := advice_for(file))}
    if not found:
        reasons = (f"{file}: {advice}" for file, advice in advised.items())
        raise GpucollectError(next(reasons, f"{folder}: holds no {_KNOWN}"))
    if skipped := [file for file in files if file not in found and file not in advised]:
        notify(f"{folder}: skipped {listed(skipped)}: not a recording")
    exported = {_stem(file.name) for file in found}
    if sources := [file for file in advised if file.stem in exported]:
        notify(f"{folder}: skipped {listed(sources)}: reading the export beside it")
    if others := [file for file in advised if file.stem not in exported]:
        notify(f"{folder}: skipped {listed(others)}: {advised[others[0]]}")
    if NCCL_LOG in found.values() and len(set(found.values())) > 1:
        notify(f"{folder}: skipped the NCCL logs, whose calls the other recordings may hold too")
        found = {file: each for file, each in found.items() if each is not NCCL_LOG}
    return list(found.items())


def _format_of(path: Path) -> Format | None:
    with open_content(path) as file:
        if not file.read(1):
            raise GpucollectError(f"{path}: the file is empty")
        for each in FORMATS:
            file.seek(0)
            if each.recognises(file):
                return each
    return None


def _run_name(paths: Sequence[Path]) -> str:
    """The name of the one file, or of the folder that holds them all."""
    name = Path(os.path.commonpath([os.path.abspath(path) for path in paths])).name
    return encodable(_stem(name), MAX_LABEL_LENGTH) or "recording"


def _stem(name: str) -> str:
    for suffix in _SUFFIXES:
        name = name.removesuffix(suffix)
    return name
