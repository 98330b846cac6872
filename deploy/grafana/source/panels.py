"""The four kinds of panel that the dashboards use, all of them built into Grafana."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, prometheus
from grafana_foundation_sdk.builders import stat as stat_panel
from grafana_foundation_sdk.builders import table as table_panel
from grafana_foundation_sdk.builders import timeseries as timeseries_panel
from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.models import common as choices
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATA_SOURCE = choices.DataSourceRef(type_val="prometheus", uid="${datasource}")
SHARE, SECONDS, BYTES_PER_S, PER_S, COUNT = "percentunit", "s", "Bps", "cps", "short"
NEEDS_RULES = " Needs gpucollect's rules."

Panel = Any
"""One of the SDK's builders, which share no base class."""

_HEIGHT = 9
_HEADINGS = {"instance": "Node", "gpu": "GPU", "alertname": "Alert", "size_class": "Size"}


@dataclass(frozen=True)
class Column:
    title: str
    query: str
    unit: str


def stat(title: str, description: str, unit: str, query: str) -> Panel:
    panel = _described(stat_panel.Panel(), title, description, 6, 4).unit(unit)
    panel.color_mode(choices.BigValueColorMode.NONE).no_value("unknown")
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(_target(query, "A").instant())


def graph(
    title: str,
    description: str,
    unit: str,
    queries: Mapping[str, str],
    width: int = 12,
    stacked: bool = False,
) -> Panel:
    """`queries` are keyed by their legend."""
    panel = (
        _described(timeseries_panel.Panel(), title, description, width, _HEIGHT).unit(unit).min(0)
    )
    legend = common.VizLegendOptions().show_legend(True).placement(choices.LegendPlacement.BOTTOM)
    panel.legend(legend.display_mode(choices.LegendDisplayMode.LIST))
    tooltip = common.VizTooltipOptions().mode(choices.TooltipDisplayMode.MULTI)
    panel.tooltip(tooltip.sort(choices.SortOrder.DESCENDING))
    if stacked:
        panel.stacking(common.StackingConfig().mode(choices.StackingMode.NORMAL)).fill_opacity(60)
    for name, (text, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(_target(query, name).range().legend_format(text))
    return panel


def table(
    title: str,
    description: str,
    labels: str,
    columns: Sequence[Column],
    width: int = 12,
    empty: str = "",
) -> Panel:
    """A row for each set of `labels`, which every query has. The first column sorts it."""
    panel = _described(table_panel.Panel(), title, description, width, _HEIGHT)
    names = {each: _HEADINGS.get(each, each.capitalize()) for each in labels.split(", ")}
    for name, column in zip(ascii_uppercase, columns, strict=False):
        panel.with_target(_rows(column.query, name))
        panel.override_by_name(column.title, _column_style(column.unit))
        # Grafana names the field after its query only where there are several.
        names[f"Value #{name}" if columns[1:] else "Value"] = column.title
    order = {name: index for index, name in enumerate(names)}
    panel.transformations(
        [
            _step("merge"),
            _step("organize", excludeByName={"Time": True}, indexByName=order, renameByName=names),
            _step("sortBy", sort=[{"field": columns[0].title, "desc": True}]),
        ]
    )
    if "run" in names:
        panel.override_by_name("Run", _link("var-run=${__data.fields.Run:percentencode}"))
    return panel.no_value(empty) if empty else panel


def matrix(title: str, description: str, unit: str, query: str) -> Panel:
    """The query has the labels `from` and `to`. A pair without traffic is blank."""
    panel = _described(table_panel.Panel(), title, description, 24, 13).with_target(
        _rows(query, "A")
    )
    fields = {"rowField": "from", "columnField": "to", "valueField": "Value", "emptyValue": "null"}
    panel.transformations(
        [
            _step("sortBy", sort=[{"field": "to"}]),
            _step("groupingToMatrix", **fields),
            _step("sortBy", sort=[{"field": "from\\to"}]),
        ]
    )
    panel.color_scheme(FieldColor().mode(FieldColorModeId.CONTINUOUS_BLUES)).min(0).min_width(90)
    cells = {"unit": unit, "custom.cellOptions": {"type": "color-background", "mode": "basic"}}
    return panel.override_by_field_type("number", _properties(cells))


def _described(panel: Panel, title: str, description: str, width: int, height: int) -> Panel:
    panel.title(title).description(description).datasource(DATA_SOURCE)
    return panel.span(width).height(height)


def _target(query: str, name: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATA_SOURCE).expr(query).ref_id(name)


def _rows(query: str, name: str) -> prometheus.Dataquery:
    return _target(query, name).instant().format(PromQueryFormat.TABLE)


def _step(name: str, **options: object) -> DataTransformerConfig:
    return DataTransformerConfig(id_val=name, options=options)


def _properties(values: Mapping[str, object]) -> list[DynamicConfigValue]:
    return [DynamicConfigValue(id_val=name, value=value) for name, value in values.items()]


def _column_style(unit: str) -> list[DynamicConfigValue]:
    # A table's text for "no rows" would otherwise fill its unknown cells too.
    style: dict[str, object] = {"unit": unit, "noValue": "-"}
    if unit == SHARE:
        style |= {"min": 0, "max": 1, "decimals": 1}
        style["color"] = {"mode": "fixed", "fixedColor": "blue"}
        style["custom.cellOptions"] = {"type": "gauge", "mode": "basic"}
    return _properties(style)


def _link(variables: str) -> list[DynamicConfigValue]:
    url = f"/d/gpucollect-run?${{datasource:queryparam}}&${{__url_time_range}}&{variables}"
    return _properties({"links": [{"title": "Open this run", "url": url}]})
