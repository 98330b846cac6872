"""`gpucollect diff`."""

import json
import re
import sys
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpucollect.cli.destination import Destination
from gpucollect.cli.notices import notify
from gpucollect.cli.options import FILE, Parsed, comm_kernel_option
from gpucollect.collector.errors import GpucollectError

if TYPE_CHECKING:
    from gpucollect.replay.analysis.diff.result import Comparison

_FORMATS = ("text", "json")
_REGRESSED = 3
_PERCENTAGE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9}) ?%")


def _share(text: str) -> Fraction:
    """A bare number is refused: 0.05 could be meant either way."""
    match = _PERCENTAGE.fullmatch(text.strip())
    if match is None:
        raise GpucollectError(f"{text!r} is not a percentage, such as 5%")
    return Fraction(match[1]) / 100


@click.command()
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(_FORMATS),
    help="[default: json if the output ends in .json, otherwise text]",
)
@click.option("-o", "--output", type=FILE, help="Write here instead of to stdout.")
@click.option(
    "--fail-over",
    type=Parsed("percent", _share),
    help="Exit with status 3 if the median step grew by more than this, such as 5%.",
)
@comm_kernel_option
def diff(
    a: Path,
    b: Path,
    output_format: str | None,
    output: Path | None,
    fail_over: Fraction | None,
    comm_kernels: tuple[str, ...],
) -> None:
    """Say what changed in a step from recording A to recording B. Each may be a folder."""
    from gpucollect.exporters.terminal.diff import draw_comparison
    from gpucollect.exporters.terminal.screen import rendered
    from gpucollect.replay.analysis.diff.comparison import compare
    from gpucollect.replay.analysis.diff.side import read_side
    from gpucollect.replay.readers.formats import open_recordings

    destination = Destination.of(output)
    form = output_format or destination.format_among(_FORMATS)
    destination.refuse_to_replace()
    sides = (read_side(str(each), open_recordings([each], notify), comm_kernels) for each in (a, b))
    result = compare(*sides)
    if form == "json":
        destination.write(json.dumps(result.to_dict(), indent=2) + "\n")
    else:
        destination.write(rendered(partial(draw_comparison, result), destination.screen))
    if fail_over is not None:
        _judge(result, fail_over)


def _judge(result: "Comparison", limit: Fraction) -> None:
    """A gate that cannot be judged must not pass."""
    before_ns, after_ns = result.step_ns.a, result.step_ns.b
    if before_ns is None or after_ns is None:
        name = (result.a if before_ns is None else result.b).name
        raise GpucollectError(f"{name}: no steps were found, so --fail-over has nothing to judge")
    if after_ns > Fraction(before_ns) * (1 + limit):
        growth = after_ns / max(1, before_ns) - 1
        notify(f"the median step grew by {growth:.2%}, which is over {float(limit * 100):g}%")
        sys.exit(_REGRESSED)
