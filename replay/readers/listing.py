"""Lists the files behind a path that a user gave, and names several of them in a notice."""

from collections.abc import Sequence
from pathlib import Path

from gpucollect.collector.errors import GpucollectError, os_reason


def files_in(folder: Path) -> list[Path]:
    """Those directly in it, by name, without the hidden ones."""
    try:
        shown = (each for each in folder.iterdir() if not each.name.startswith("."))
        return sorted(each for each in shown if each.is_file())
    except OSError as error:
        raise GpucollectError(f"{folder}: {os_reason(error)}") from error


def refuse_special_file(path: Path) -> None:
    """A recording is read more than once, which a pipe or a device does not allow."""
    if path.exists() and not path.is_file():
        raise GpucollectError(f"{path}: not a regular file")


def listed(files: Sequence[Path]) -> str:
    return files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
