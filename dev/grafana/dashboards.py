"""What each dashboard shows."""

from dev.grafana import queries as q
from dev.grafana.layout import SAMPLES, Board, choice_variable, graph, listing, number, text_variable
from dev.grafana.queries import OVER_TIME

NOW = "5m"
HOURLY = {"measurement": "condor_usage_hourly"}
BY_TYPE = {"measurement": "condor_job_type_hourly"}
SLOTS = {"measurement": "condor_slots", "tags": ("pool",)}
PER_SCHEDD = ("pool", "schedd")
LOST = [f"{kind}_core_seconds" for kind in ("evicted", "held", "failed", "removed", "interrupted")]
RUN_FIELDS = '"job_id", "host", "outcome", "wall_seconds", "cores", "cpu_efficiency", "energy_wh", "wait_seconds", "reason", "schedd"'
SAMPLE_FIELDS = (
    '"job_id", "owner", "batch", "cores", "wall_seconds", "cpu_efficiency", "recent_cpu_efficiency", "schedd"'
)
# A superseded point has no attempts.
RUNS = f'SELECT {RUN_FIELDS} FROM "condor_run" WHERE "attempts" > 0 AND {q.where()}'
THE_JOB = '"job_id" =~ /^${job:regex}$/'
RECENT = "Between each job's two latest CPU figures, as a ratio of sums."
ENDED = "Of runs that have ended. InfluxDB splits each over its time, and Prometheus has it at its end."


def overview():
    return Board(
        "overview",
        "Pool overview",
        "24h",
        [
            number(
                "Running cores",
                "Allocated to running jobs at the latest poll.",
                "none",
                q.gauges(["running_cores"]),
                last=NOW,
            ),
            number("Running jobs", "At the latest poll.", "none", q.gauges(["running_jobs"]), last=NOW),
            number("Idle jobs", "Waiting for a slot at the latest poll.", "none", q.gauges(["idle_jobs"]), last=NOW),
            number("CPU efficiency now", "As `report now` gives it.", "percentunit", q.efficiency_now(), last=NOW),
            graph(
                "Running cores by group",
                "As of each interval's last poll.",
                "none",
                q.gauges(["running_cores"], OVER_TIME, "group"),
                by="group",
                stacked=True,
            ),
            graph(
                "Jobs by status",
                "A schedd that did not answer is missing, not zero.",
                "none",
                q.gauges(["running_jobs", "idle_jobs", "held_jobs", "suspended_jobs"], OVER_TIME),
            ),
            graph(
                "CPU efficiency by schedd", RECENT, "percentunit", q.recent_efficiency(OVER_TIME, "schedd"), by="schedd"
            ),
            graph(
                "Held jobs by cause",
                "`condormeter report waiting` has the reasons, and what to do.",
                "none",
                q.gauges(
                    ["held_jobs"], OVER_TIME, "cause", measurement="condor_holds", tags=(*q.ACCOUNT_TAGS, "cause")
                ),
                by="cause",
                stacked=True,
            ),
            listing(
                "Owners now",
                "At the latest poll.",
                "none",
                q.gauges(["running_jobs", "running_cores", "idle_jobs", "held_jobs"], "owner"),
                width=12,
                last=NOW,
            ),
        ],
    )


def efficiency():
    idle = q.derive(
        {
            "idle_core_hours": '("measured_core_seconds" - "measured_cpu_seconds") / 3600',
            "efficiency": '"measured_cpu_seconds" / "measured_core_seconds"',
        },
        q.sums(["measured_core_seconds", "measured_cpu_seconds"], "owner", **HOURLY),
        "owner",
        given="measured_core_seconds",
    )
    worst = f'SELECT top("idle_core_seconds", 25) AS "idle_core_seconds", {SAMPLE_FIELDS} FROM "condor_running" WHERE {q.where()}'
    alerts = f'SELECT "owner", "batch", "firing", "rules", "jobs", "worst_job_ids", "advice" FROM "condor_alert" WHERE {q.where()} ORDER BY time DESC LIMIT 100'
    return Board(
        "efficiency",
        "Efficiency",
        "24h",
        [
            graph(
                "CPU efficiency by group", RECENT, "percentunit", q.recent_efficiency(OVER_TIME, "group"), by="group"
            ),
            graph(
                "Jobs that break a rule",
                "As the daemon judges them.",
                "none",
                q.gauges(["low_efficiency_jobs", "stalled_jobs", "overuse_jobs"], OVER_TIME),
            ),
            listing(
                "Worst jobs now",
                "By idle core time. The panel's time range should equal the sample interval.",
                "none",
                worst,
                source=SAMPLES,
                last=NOW,
            ),
            listing("Idle core-hours by owner", f"{ENDED} Overuse offsets idleness here.", "none", idle, width=12),
            listing("Alerts now", "One row for each poll, newest first.", "none", alerts, width=12, last=NOW),
        ],
    )


def owner():
    samples = f'SELECT "cpu_efficiency", "recent_cpu_efficiency" FROM "condor_running" WHERE {THE_JOB} AND {q.where()} GROUP BY "schedd"'
    return Board(
        "owner",
        "Owner and job",
        "7d",
        [
            graph(
                "Cores",
                "Of the chosen owners.",
                "none",
                q.gauges(["running_cores", "idle_cores", "held_cores"], OVER_TIME),
            ),
            graph(
                "CPU efficiency of ended runs", ENDED, "percentunit", q.efficiency(OVER_TIME, **HOURLY), interval="1h"
            ),
            listing(
                "Latest runs", "Click a job id to see that job below.", "none", f"{RUNS} ORDER BY time DESC LIMIT 200"
            ),
            listing("The job's runs", "Of the job id above.", "none", f"{RUNS} AND {THE_JOB}", width=12),
            graph(
                "The job while it ran",
                "Over the whole run, and between the two latest figures.",
                "percentunit",
                samples,
                source=SAMPLES,
            ),
        ],
        [text_variable("job", "Job id")],
    )


def accounting():
    energy = q.derive(
        {"energy_wh": '"energy_wh"'}, q.sums(["energy_wh", "energy_core_seconds"]), given="energy_core_seconds"
    )
    daily_energy = q.derive(
        {"energy_wh": '"energy_wh"'},
        q.sums(["energy_wh", "energy_core_seconds"], OVER_TIME, "group"),
        "group",
        given="energy_core_seconds",
    )
    figures = ["core_seconds", "cpu_seconds", "gpu_seconds", "hs06_seconds"]
    days = {"stacked": True, "bars": True, "interval": "1d"}
    return Board(
        "accounting",
        "Accounting and energy",
        "30d/d",
        [
            number(
                "Core-hours",
                f"{ENDED} As `report usage`, without its provisional part.",
                "none",
                q.in_hours(["core_seconds"]),
                5,
            ),
            number("Jobs", "That ended.", "none", q.sums(["jobs"]), 4),
            number(
                "CPU efficiency", "A ratio of sums, over the runs whose CPU is known.", "percentunit", q.efficiency(), 5
            ),
            number("Estimated energy", "From machine benchmarks, for the share shown beside it.", "watth", energy, 5),
            number(
                "Core-hours that the energy covers",
                "The rest has no estimate.",
                "percentunit",
                q.ratio("coverage", "energy_core_seconds", "core_seconds"),
                5,
            ),
            graph(
                "Core-hours by group",
                ENDED,
                "none",
                q.in_hours(["core_seconds"], OVER_TIME, "group"),
                by="group",
                **days,
            ),
            graph(
                "Estimated energy by group",
                "Only runs with machine benchmarks or a default.",
                "watth",
                daily_energy,
                by="group",
                **days,
            ),
            listing(
                "Core time by owner",
                ENDED,
                "none",
                q.derive(
                    {"core_hours": '"core_seconds" / 3600', "runs": '"runs"'},
                    q.sums(["core_seconds", "runs"], "owner"),
                    "owner",
                ),
            ),
            listing(
                "Usage by owner",
                f"{ENDED} Each sum is over the runs that have the figure.",
                "none",
                q.in_hours(figures, "group", "owner"),
                width=12,
            ),
            graph("Badput core-hours", "Of runs that did not complete.", "none", q.in_hours(LOST, OVER_TIME), **days),
        ],
        [choice_variable("rollup", "Sums (hourly, for a zone other than UTC)", "daily", "hourly")],
        "utc",
    )


def capacity():
    def mean_cores(name, field):
        return q.derive({name: f'"{field}" * 1000 / $__interval_ms'}, q.sums([field], OVER_TIME, **HOURLY))

    def means(fields, measurement, tags):
        return q.gauges(fields, OVER_TIME, measurement=measurement, tags=tags, over_time="mean")

    def shares(resource, *names):
        return means([f"{name}_{resource}" for name in names], **SLOTS)

    waiting = q.derive(
        {"waiting_cores": '"idle_cores" + "unmaterialized_cores"'}, q.gauges(["idle_cores", "unmaterialized_cores"])
    )
    return Board(
        "capacity",
        "Capacity",
        "90d",
        [
            number("Cores", "Present at the latest poll.", "none", q.gauges(["total_cores"], **SLOTS), last=NOW),
            number(
                "Claimed",
                "The share of the cores.",
                "percentunit",
                q.ratio("claimed", "claimed_cores", "total_cores", source=q.gauges, **SLOTS),
                last=NOW,
            ),
            number(
                "Stranded cores",
                "Free on nodes with no memory left.",
                "none",
                q.gauges(["stranded_cores"], **SLOTS),
                last=NOW,
            ),
            number("Waiting cores", "Asked for by idle and unmaterialized jobs.", "none", waiting, last=NOW),
            graph(
                "Demand against capacity",
                "Mean cores. A run counts once it has ended, so the latest days grow.",
                "none",
                shares("cores", "total"),
                mean_cores("allocated", "core_seconds"),
                mean_cores("really_used", "cpu_seconds"),
                means(["waiting_cores"], "condor_waiting_hourly", PER_SCHEDD),
                interval="1h",
                width=24,
            ),
            graph(
                "Cores by state",
                "Means. Free includes stranded.",
                "none",
                shares("cores", "claimed", "free", "draining", "stranded"),
                width=8,
            ),
            graph("Memory", "Means.", "bytes", shares("memory_bytes", "total", "claimed"), width=8),
            graph("GPUs", "Means.", "none", shares("gpus", "total", "claimed"), width=8),
        ],
    )


def shares():
    def by_group(field):
        options = {"measurement": "condor_shares", "tags": ("pool", "group"), "equal": [("owner", "none")]}
        return q.gauges([field], OVER_TIME, "group", **options)

    fair = q.readings(
        "last",
        ["fair_share", "priority"],
        "group",
        "owner",
        measurement="condor_shares",
        tags=("pool", "owner", "group"),
        unequal=[("owner", "none")],  # That is the group's own account.
    )
    return Board(
        "shares",
        "Shares",
        "24h",
        [
            graph(
                "Quota by group",
                "A group's quota includes its subgroups'.",
                "none",
                by_group("quota_cores"),
                by="group",
            ),
            graph("Own quota by group", "Without its subgroups'.", "none", by_group("own_quota_cores"), by="group"),
            graph(
                "Cores in use by group",
                "Of running jobs, without subgroups.",
                "none",
                q.gauges(["running_cores"], OVER_TIME, "group"),
                by="group",
                stacked=True,
            ),
            graph(
                "Cores waiting by group",
                "Of idle jobs, without subgroups.",
                "none",
                q.gauges(["idle_cores"], OVER_TIME, "group"),
                by="group",
            ),
            listing(
                "Owners' shares now", "By the negotiator. A lower priority is better.", "none", fair, width=12, last=NOW
            ),
        ],
    )


def dags():
    slowest = f'SELECT top("wall_seconds", 25) AS "wall_seconds", "dag_node", "job_type", "host", "job_id", "schedd", "dag" FROM "condor_run" WHERE "dag_node" != \'\' AND "cores" > 0 AND {q.where()}'
    return Board(
        "dags",
        "DAGs by job type",
        "7d",
        [
            graph(
                "Core-hours by job type",
                ENDED,
                "none",
                q.in_hours(["core_seconds"], OVER_TIME, "job_type", **BY_TYPE),
                by="job_type",
                stacked=True,
                bars=True,
                interval="1h",
            ),
            listing(
                "CPU efficiency by job type",
                "A ratio of sums.",
                "percentunit",
                q.efficiency("job_type", **BY_TYPE),
                width=12,
            ),
            listing(
                "Job types",
                ENDED,
                "none",
                q.sums(["jobs", "runs", "core_seconds", *LOST[:3]], "job_type", **BY_TYPE),
                width=12,
            ),
            listing("Slowest nodes", "Reads single runs, so keep the time range short.", "none", slowest, width=12),
        ],
    )


def waste():
    def by_cause(selected):
        causes = {
            "out_of_memory": "out_of_memory",
            "out_of_disk": "out_of_disk",
            "file_transfer": "input_transfer|output_transfer",
            "exit_code": "exit_code",
            "signal": "signal",
            "preempted": "preempted|vacated",
            "node_or_network": "node_fault|lost_contact|cannot_start",
            "policy": "time_limit|job_policy|site_policy",
        }
        source = f'FROM "condor_run" WHERE {q.where()}'
        return [
            f'SELECT {selected} AS "{name}" {source} AND "cause" =~ /^({pattern})$/{q.group_by(OVER_TIME)}'
            for name, pattern in causes.items()
        ]

    def idle(name, measured, used, divisor):
        parts = q.sums([measured, used], "owner", **HOURLY)
        return q.derive({name: f'("{measured}" - "{used}") / {divisor}'}, parts, "owner", given=measured)

    hosts = f'SELECT "host", "rules", "summary", "advice", "silenced" FROM "condor_alert" WHERE "subject" = \'host\' AND "firing" = 1 AND {q.where(("pool",))} ORDER BY time DESC LIMIT 100'
    single_runs = "Where they ended. It reads single runs, so keep the time range short."
    hours = {"stacked": True, "bars": True, "interval": "1h"}
    return Board(
        "waste",
        "GPUs, memory and failures",
        "24h",
        [
            graph(
                "GPUs allocated and used",
                "Use is each run's mean so far, and is known only for the measured GPUs.",
                "none",
                q.gauges(["running_gpus", "measured_gpus", "used_gpus", "waiting_gpus"], OVER_TIME),
            ),
            graph(
                "GPU efficiency by owner",
                "Of running jobs, as a ratio of sums.",
                "percentunit",
                q.ratio("efficiency", "used_gpus", "measured_gpus", OVER_TIME, "owner", source=q.gauges),
                by="owner",
            ),
            graph(
                "Memory allocated and used",
                "Use is the sum of the jobs' peaks so far.",
                "bytes",
                q.gauges(["running_memory_bytes", "used_memory_bytes", "waiting_memory_bytes"], OVER_TIME),
            ),
            graph(
                "Time in file transfer",
                f"{ENDED} In hours on a slot.",
                "none",
                q.in_hours(["input_seconds", "output_seconds"], OVER_TIME, **HOURLY),
                **hours,
            ),
            listing(
                "Idle GPU-hours by owner",
                ENDED,
                "none",
                idle("idle_gpu_hours", "measured_gpu_seconds", "used_gpu_seconds", 3600),
                width=12,
            ),
            listing(
                "Idle memory by owner",
                f"{ENDED} Memory allocated above each run's peak, in GiB-hours. Overuse offsets idleness here.",
                "none",
                idle("idle_gib_hours", "measured_memory_byte_seconds", "used_memory_byte_seconds", 3600 * 2**30),
                width=12,
            ),
            graph("Runs lost, by cause", single_runs, "none", *by_cause('sum("attempts")'), **hours),
            graph("Badput core-hours, by cause", single_runs, "none", *by_cause('sum("core_seconds") / 3600'), **hours),
            listing(
                "Bad hosts", "Black holes and slow hosts. One row for each poll, newest first.", "none", hosts, last=NOW
            ),
        ],
    )


def health():
    def latest(function, fields, *by):
        return q.readings(function, fields, *by, measurement="condormeter_health", tags=PER_SCHEDD)

    errors = f'SELECT "error", "schedd" FROM "condormeter_health" WHERE "up" = 0 AND {q.where(PER_SCHEDD)} ORDER BY time DESC LIMIT 50'
    return Board(
        "health",
        "condormeter's health",
        "24h",
        [
            listing(
                "Schedds",
                "At each one's latest poll.",
                "none",
                latest("last", ["up", "ads_read", "ads_skipped", "gaps", "open_gaps"], "schedd"),
                width=12,
            ),
            listing("Failed polls", "Newest first.", "none", errors, width=12),
            graph(
                "Poll duration",
                "The longest in each interval.",
                "s",
                latest("max", ["poll_seconds"], OVER_TIME, "schedd"),
                by="schedd",
            ),
            graph(
                "Ads read",
                "Whole ads in one poll.",
                "none",
                latest("max", ["ads_read"], OVER_TIME, "schedd"),
                by="schedd",
            ),
            graph(
                "Delivery",
                "An outage of InfluxDB shows here once it is over.",
                "none",
                latest("max", ["backlog_points", "refused_points", "dropped_points"], OVER_TIME),
            ),
            graph(
                "Age of the backlog",
                "How long the oldest point had waited.",
                "s",
                latest("max", ["backlog_age_seconds"], OVER_TIME),
            ),
        ],
    )


def daemons():
    def latest(function, fields, kind, *by):
        equal = [("daemon", kind)] if kind else []
        return q.readings(function, fields, *by, measurement="condor_daemon", tags=("pool",), equal=equal)

    def by_name(title, description, unit, field, kind):
        return graph(title, description, unit, latest("max", [field], kind, OVER_TIME, "name"), by="name", width=8)

    def share(numerator, denominator, kind):
        parts = latest("max", [numerator, denominator], kind, OVER_TIME, "name")
        return q.derive({"share": f'"{numerator}" / "{denominator}"'}, parts, "name", given=denominator)

    listed = latest("last", ["is_listed", "duty_cycle", "restarts"], None, "daemon", "name")
    return Board(
        "daemons",
        "HTCondor's daemons",
        "24h",
        [
            listing("Daemons now", "Restarts are those of the past day.", "none", listed, width=12, last=NOW),
            listing(
                "Nodes by version",
                "Vanished nodes have left in the past day. `condormeter report daemons` names them.",
                "none",
                latest("last", ["nodes", "vanished_nodes"], "startd", "name"),
                width=12,
                last=NOW,
            ),
            by_name("Schedds' duty cycle", "Above 95%, a schedd is overloaded.", "percentunit", "duty_cycle", "schedd"),
            graph(
                "Shadows against their limit",
                "At 100%, the schedd starts no more jobs.",
                "percentunit",
                share("shadows", "max_shadows", "schedd"),
                by="name",
                width=8,
            ),
            by_name(
                "Queued input transfers", "Jobs that wait on their slots.", "none", "queued_input_transfers", "schedd"
            ),
            by_name(
                "Queued output transfers", "Jobs that wait on their slots.", "none", "queued_output_transfers", "schedd"
            ),
            by_name(
                "Negotiation cycle", "The length of the last that was reported.", "s", "cycle_seconds", "negotiator"
            ),
            by_name("Matches in a cycle", "Of the last that was reported.", "none", "cycle_matches", "negotiator"),
            by_name("Collector's duty cycle", "Over its last 20 minutes.", "percentunit", "duty_cycle", "collector"),
            by_name(
                "Lost updates",
                "Ads that did not reach the collector in 20 minutes.",
                "none",
                "lost_updates",
                "collector",
            ),
            by_name("Vanished nodes", "Those that have left in the past day.", "none", "vanished_nodes", "startd"),
        ],
    )


def influxdb_dashboards():
    makers = (overview, efficiency, waste, owner, accounting, capacity, shares, dags, daemons, health)
    return {make.__name__: make().for_influxdb() for make in makers}


def prometheus_dashboards():
    """Each has those panels of some of the dashboards above whose figures are metrics too."""
    parts = {
        ("pool", "Pool"): (overview, capacity, shares),
        ("owners", "Owners"): (accounting, owner),
        ("efficiency", "Efficiency"): (efficiency, waste),
        ("health", "Health"): (daemons, health),
    }
    return {
        name: Board(
            name, title, "24h", [panel for make in makers for panel in make().panels if panel.has_metrics]
        ).for_prometheus()
        for (name, title), makers in parts.items()
    }
