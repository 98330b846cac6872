"""What all dashboards share: their variables, and the links between them."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders.dashboard import (
    CustomVariable,
    Dashboard,
    DashboardLink,
    DatasourceVariable,
    QueryVariable,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

from deploy.grafana.source.panels import DATA_SOURCE, Panel
from deploy.grafana.source.queries import NODES, RUN, RUNS, series

_TAG = "gpucollect"
_WINDOWS = ("1m", "5m", "15m")


def board(
    name: str,
    title: str,
    description: str,
    panels: Sequence[Panel],
    *more: QueryVariable,
    every_run: bool = False,
) -> Dashboard:
    result = Dashboard(f"gpucollect: {title}").uid(f"{_TAG}-{name}").description(description)
    result.tags([_TAG]).time("now-15m", "now").refresh("30s").tooltip(DashboardCursorSync.CROSSHAIR)
    others = DashboardLink("gpucollect").type(DashboardLinkType.DASHBOARDS).tags([_TAG])
    others.build().placement = None  # The SDK would hide them in a menu.
    result.link(others.include_vars(True).keep_time(True))
    result.variables([*_variables(every_run), *more])
    for number, panel in enumerate(panels, 1):
        result.with_panel(panel.id(number))
    return result


def any_of(name: str, label: str, selector: str) -> QueryVariable:
    """All is a pattern, which takes in an empty label too, and stays short in a large job."""
    everything = VariableOption(selected=True, text="All", value="$__all")
    variable = _one_of(name, label, selector).multi(True).include_all(True)
    return variable.all_value(".*").current(everything)


def _one_of(name: str, label: str, selector: str) -> QueryVariable:
    variable = QueryVariable(name).label(name.capitalize()).datasource(DATA_SOURCE)
    variable.query(f"label_values({selector}, {label})").sort(VariableSort.NUMERICAL_ASC)
    return variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)


def _variables(every_run: bool) -> list[DatasourceVariable | QueryVariable | CustomVariable]:
    runs = RUNS if every_run else RUN
    window = CustomVariable("window").label("Window").values(",".join(_WINDOWS))
    window.description("How far back the tables and matrices look.")
    return [
        DatasourceVariable("datasource").label("Data source").type("prometheus"),
        (any_of if every_run else _one_of)("run", "run", "gpucollect_run_info"),
        any_of("node", "instance", "gpucollect_gpu_info" if every_run else series("run_info", RUN)),
        any_of("rank", "rank", series("observed_seconds_total", runs, NODES)),
        window.current(VariableOption(selected=True, text=_WINDOWS[0], value=_WINDOWS[0])),
    ]
