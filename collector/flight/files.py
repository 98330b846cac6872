"""Turns kept messages into a capture, a piece at a time, and saves pieces as a private file."""

import os
import socket
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpucollect.collector.capture.pieces import capture_pieces
from gpucollect.collector.errors import GpucollectError, os_reason
from gpucollect.collector.flight.kept import Kept, readable

# Small, since intake waits while a piece is packed.
_PIECE_BYTES = 1 << 18


def snapshot_pieces(kept: deque[Kept]) -> Iterator[bytes]:
    """Empties `kept` as it goes."""
    messages = (each for _ in range(len(kept)) for each in readable(kept.popleft()))
    return capture_pieces(messages, socket.gethostname(), _PIECE_BYTES)


def file_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def save_privately(path: Path, pieces: Iterable[bytes]) -> None:
    """The file appears whole or not at all."""
    try:
        descriptor, draft = tempfile.mkstemp(".tmp", ".gpucollect-", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines(pieces)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise GpucollectError(f"{path}: cannot write: {os_reason(error)}") from error
