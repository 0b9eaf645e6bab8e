"""Descriptions of panels and dashboards, and how Grafana's foundation SDK builds them for each kind of data source."""

from collections.abc import Callable
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, stat, table, timeseries
from grafana_foundation_sdk.cog import builder, variants
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as models

from condormeter.model.measurements import MEASUREMENTS, TAGS

MAIN, SAMPLES = "condormeter", "condormeter-samples"
_TEXTS = {*TAGS, *(field.name for known in MEASUREMENTS for field in known.fields if field.type is str)}
# The last that fits a column counts. Without the unit `string`, Grafana rounds a text such as the job id 1234.10.
_COLUMN_UNITS = {
    ".*_seconds": "s",
    ".*core_seconds": "suffix: core-s",
    ".*_bytes": "bytes",
    ".*efficiency|duty_cycle|fair_share": "percentunit",
    ".*_wh": "watth",
    "|".join(sorted(_TEXTS)): "string",
}
_LETTERS = "ABCDEFGHIJKL"


class Target(builder.Builder, variants.Dataquery):
    """The SDK has no query type for InfluxDB."""

    def __init__(self, **values):
        self.values = values

    def build(self):
        return self

    def to_json(self):
        return self.values


class Panel(NamedTuple):
    make: Callable
    title: str
    description: str
    unit: str
    queries: tuple
    width: int
    height: int
    form: str = "time_series"
    source: str = MAIN
    last: str | None = None
    by: str | None = None
    interval: str | None = None

    @property
    def has_metrics(self):
        return all(getattr(query, "promql", None) for query in self.queries)

    def _begin(self, kind, uid, owner_board):
        panel = self.make().title(self.title).description(self.description).unit(self.unit)
        panel.datasource(_source(kind, uid)).span(self.width).height(self.height)
        if self.form == "table":
            for pattern, unit in _COLUMN_UNITS.items():
                panel.override_by_regexp(f"/^({pattern})$/", [models.DynamicConfigValue("unit", unit)])
            links = {"owner": "&var-owner=${__value.raw:percentencode}"}
            if '"job_id"' in self.queries[0]:  # Each schedd has its own ids.
                links["job_id"] = (
                    "&var-job=${__value.raw:percentencode}&var-schedd=${__data.fields.schedd:percentencode}"
                )
            for column, values in links.items():
                link = {"title": "Show these jobs", "url": f"/d/{owner_board}?${{__url_time_range}}{values}"}
                panel.override_by_name(column, [models.DynamicConfigValue("links", [link])])
        return panel

    def for_influxdb(self):
        panel, alias = (
            self._begin("influxdb", self.source, "condormeter-owner"),
            f"$tag_{self.by}" if self.by else "$col",
        )
        for name, query in zip(_LETTERS, self.queries, strict=False):
            panel.with_target(Target(refId=name, rawQuery=True, query=query, resultFormat=self.form, alias=alias))
        return panel.time_from(self.last) if self.last else panel

    def for_prometheus(self):
        panel = self._begin("prometheus", "${datasource}", "condormeter-prometheus-owners")
        if self.interval == "1d":  # Counters have no daily sums to keep to.
            panel.interval("1h")
        expressions = [pair for query in self.queries for pair in query.promql.items()]
        for name, (column, expression) in zip(_LETTERS, expressions, strict=False):
            legend = f"{{{{{self.by}}}}}" if self.by else column
            when = {"range": bool(self.interval), "instant": not self.interval}
            panel.with_target(Target(refId=name, expr=expression, legendFormat=legend, format=self.form, **when))
        if self.form == "table":
            # Each query gives a table of its own. Grafana names its figures by the query, if there are several.
            names = {f"Value #{name}": column for name, (column, _) in zip(_LETTERS, expressions, strict=False)}
            options = {"excludeByName": {"Time": True}, "renameByName": names | {"Value": expressions[0][0]}}
            panel.with_transformation(models.DataTransformerConfig(id_val="merge", options={}))
            panel.with_transformation(models.DataTransformerConfig(id_val="organize", options=options))
        return panel


def _source(kind, uid):
    return common_models.DataSourceRef(type_val=kind, uid=uid)


def graph(title, description, unit, *queries, stacked=False, bars=False, interval="2m", width=12, **options):
    def make():
        panel = timeseries.Panel().interval(interval).min(0).legend(common.VizLegendOptions().show_legend(True))
        if stacked:
            panel.stacking(common.StackingConfig().mode(common_models.StackingMode.NORMAL)).fill_opacity(60)
        return panel.draw_style(common_models.GraphDrawStyle.BARS) if bars else panel

    return Panel(make, title, description, unit, queries, width, 8, interval=interval, **options)


def number(title, description, unit, query, width=6, **options):
    def make():
        panel = stat.Panel().reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"])).no_value("unknown")
        return panel.color_mode(common_models.BigValueColorMode.NONE).graph_mode(common_models.BigValueGraphMode.NONE)

    return Panel(make, title, description, unit, (query,), width, 4, **options)


def listing(title, description, unit, query, width=24, **options):
    return Panel(table.Panel, title, description, unit, (query,), width, 9, "table", **options)


def text_variable(name, label):
    return dashboard.TextBoxVariable(name).label(label)


def choice_variable(name, label, *choices):
    current = models.VariableOption(selected=True, text=choices[0], value=choices[0])
    return dashboard.CustomVariable(name).label(label).values(",".join(choices)).current(current)


class Board(NamedTuple):
    name: str
    title: str
    since: str
    panels: list
    variables: tuple = ()
    timezone: str = "browser"

    def for_influxdb(self):
        # InfluxDB 3 Core reads only so many files for a query, and queue totals take 144 a day.
        measurements = '"condor_queue", "condor_usage_daily"' if self.since.endswith("h") else '"condor_usage_daily"'
        tags = _tag_variables(
            _source("influxdb", MAIN), f'SHOW TAG VALUES FROM {measurements} WITH KEY = "{{}}" WHERE $timeFilter'
        )
        return self._build("condormeter", [*tags, *self.variables], [panel.for_influxdb() for panel in self.panels])

    def for_prometheus(self):
        source = dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus")
        tags = _tag_variables(_source("prometheus", "${datasource}"), "label_values(condormeter_allocated_cores, {})")
        return self._build("condormeter-prometheus", [source, *tags], [panel.for_prometheus() for panel in self.panels])

    def _build(self, family, variables, panels):
        links = dashboard.DashboardLink("condormeter").type(models.DashboardLinkType.DASHBOARDS).tags([family])
        result = dashboard.Dashboard(self.title).uid(f"{family}-{self.name}").tags([family])
        result.time(f"now-{self.since}", "now").timezone(self.timezone).link(links.include_vars(True))
        for variable in variables:
            result.with_variable(variable)
        for number, panel in enumerate(panels, 1):
            result.with_panel(panel.id(number))
        built = result.build()
        built.links[0].placement = None  # Grafana before 12 knows no placement.
        return built


def _tag_variables(source, query):
    everything = models.VariableOption(selected=True, text="All", value="$__all")
    for tag in ("pool", "schedd", "group", "owner"):
        variable = dashboard.QueryVariable(tag).datasource(source).query(query.format(tag)).current(everything)
        yield (
            variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).multi(True).include_all(True).all_value(".*")
        )
