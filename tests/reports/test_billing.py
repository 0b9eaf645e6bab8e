"""Bills and group trees, against arithmetic."""

import json

import pytest
from pytest import approx

from dev.made_up import DAY, HOUR, T0, epoch, finished, running, save
from dev.stand_in import StandInPool
from tests.helpers import cli, pick, report, succeed, unix

PRICES = """
timezone = "Europe/Berlin"
[[prices]]
since = 2026-03-30
core_hour = 0.03
gpu_hour = 1
memory_gib_hour = 0.002
[[prices]]
since = "2026-01-01"
core_hour = 0.02
gpu_hour = 0.5
memory_gib_hour = 0.001
[[prices]]
since = 2026-01-01
groups = ["phys.students"]
core_hour = 0.001
"""
MARCH = ("--since", "2026-03", "--until", "2026-04")


@pytest.fixture(params=["files", "ledger"])
def source(request, tmp_path):
    def source(*ads, settings=PRICES):
        (config := tmp_path / "c.toml").write_text(settings)
        path = save(tmp_path / "ads", *ads)
        if request.param == "files":
            return "--config", config, "--from", path
        succeed("import", path, "--state-dir", tmp_path)
        return "--config", config, "--state-dir", tmp_path

    return source


def test_a_run_is_split_at_a_change_of_price_and_of_daylight_saving_time(source):
    start, end = unix("2026-03-28T12:00+01:00"), unix("2026-04-01T06:00+02:00")
    sizes = {"RequestCpus": 4, "RequestGPUs": 1, "RequestMemory": 8192, "QDate": start}
    place = source(finished(end - start, 100, 1, start, **sizes))
    old, new = 4 * 0.02 + 0.5 + 8 * 0.001, 4 * 0.03 + 1 + 8 * 0.002
    days = report("usage", "--by", "day", *place)
    assert pick(days, "core_hours") == [48, 92, 96, 96, 24], "29 March has 23 hours"
    assert pick(days, "cost") == approx([12 * old, 23 * old, 24 * new, 24 * new, 6 * new], abs=0.01)
    assert pick(report("usage", *MARCH, *place), "cost", "memory_gib_hours") == [
        (round(35 * old + 48 * new, 2), 83 * 8)
    ]


def test_rows_add_up_to_the_cent(source):
    place = source(*(finished(1000, 900, n, Owner=f"user{n}") for n in range(1, 31)))
    costs = pick(report("usage", *place), "cost")
    assert sum(round(cost * 100) for cost in costs) == round(30 * 1000 / HOUR * 0.02 * 100) == 17
    assert "Total: 0.17." in succeed("report", "usage", *place).out


def test_group_trees(source):
    groups = {"phys": 1, "phys.theory": 2, "phys.students.year1": 4, "physiology": 8, "phys_x": 16}
    ads = [finished(100 * HOUR, HOUR, n, AcctGroup=name, RequestCpus=n, ExitCode=1) for name, n in groups.items()]
    place = source(*ads)
    assert pick(report("usage", "--group", "phys", *place), "core_hours") == [100]
    note = "Left out: the subgroups phys.students.year1, phys.theory, which used 600 core-hours"
    for name in ("usage", "jobs", "failures", "capacity"):
        assert note in succeed("report", name, "--group", "phys", *place).out
    whole = report("usage", "--group", "phys", "--subgroups", *place)
    assert pick(whole, "core_hours", "cost") == [(700, approx(300 * 0.02 + 400 * 0.001))]
    assert pick(report("usage", "--by", "group", "--group-depth", 1, *place), "group", "core_hours", "cost") == [
        ("phys_x", 1600, 32),
        ("physiology", 800, 16),
        ("phys", 700, 6.4),
    ]
    assert len(report("runs", "--group", "phys", "--subgroups", *place)) == 3
    by_group = ("--by", "group", "--group-depth", 2, "--group", "phys", "--subgroups", *place)
    assert pick(report("failures", *by_group), "group", "lost_cost") == [
        ("phys.students", 0.4),
        ("phys.theory", 4),
        ("phys", 2),
    ]
    idle = dict(pick(report("efficiency", *by_group), "group", "idle_cost"))
    assert idle == {"phys.students": 0.4, "phys.theory": 199 * 0.02, "phys": 99 * 0.02}


@pytest.mark.parametrize(("is_charged", "cost"), [("true", 3.8), ("false", 1.8)])
def test_runs_that_the_site_lost(source, is_charged, cost):
    ads = [epoch(100 * HOUR, 0, 1, VacateReasonCode=1019), finished(50 * HOUR, 0, 2, ExitCode=1)]
    # An owner's condor_vacate_job gives 1022, and on HTCondor 23 no code at all.
    ads += [epoch(10 * HOUR, 0, 3, VacateReasonCode=1004), epoch(10 * HOUR, 0, 4, VacateReasonCode=1022)]
    ads.append(epoch(10 * HOUR, 0, 5, LastVacateTime=T0 + 10 * HOUR))
    ads.append(finished(10 * HOUR, 0, 6, JobStatus=3, CompletionDate=None, RemoveReason="failed to reconnect"))
    place = source(*ads, settings=f"{PRICES}[billing]\ncharge_lost_runs = {is_charged}")
    assert pick(report("usage", *place), "core_hours", "cost") == [(190, cost)]


def test_a_statement_says_when_it_is_incomplete(source, tmp_path):
    start = unix("2026-03-29T22:00Z") - 10 * HOUR
    ads = [
        finished(20 * HOUR, HOUR, 1, start, AcctGroup="bio", RequestMemory=1024),
        finished(HOUR, 9, 2, start, AcctGroup="bio"),
    ]
    ads += [running(HOUR, 3, start, AcctGroup="bio", RequestMemory=1024), finished(DAY, 1, 4, start, AcctGroup="other")]
    place = "--group", "bio", *MARCH, *source(*ads)
    assert cli("report", "usage", *place, "--html", tmp_path / "page.html").code == 3
    page = (tmp_path / "page.html").read_text()
    for words in (
        "Statement for bio, March 2026 (INCOMPLETE)",
        "Total: 0.57.",
        "the memory of 1 run is unknown",
        "still going",
    ):
        assert words in page
    charges = json.loads(cli("report", "usage", *place, "--section", "charges", "--format", "json").out)
    assert pick(charges, "quantity", "price", "cost") == [
        (12, 0.02, 0.24),
        (11, 0.001, 0.01),
        (10, 0.03, 0.3),
        (10, 0.002, 0.02),
    ]


def test_use_before_the_first_price_has_no_cost(source):
    place = source(finished(HOUR, 1, 1, T0 - 2 * DAY))
    assert pick(report("usage", *place), "cost") == [None]
    assert "1.00 core-hours have no price" in succeed("report", "usage", *place).out


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("since = 2027-01-01\ncore_hour = -1", "prices.3.core_hour"),
        ('since = 2027-01-01\ncore_hour = "0,02"', "prices.3.core_hour"),
        ('since = "01/02/2027"', "prices.3.since"),
        ("since = 2027-01-01\ncpu_hour = 1", "prices.3.cpu_hour: no such setting"),
        ("since = 2026-03-30", "two entries begin on 2026-03-30"),
    ],
)
def test_a_malformed_price_is_named(tmp_path, entry, words):
    (tmp_path / "c.toml").write_text(f"{PRICES}[[prices]]\n{entry}")
    result = cli("report", "usage", "--config", tmp_path / "c.toml")
    assert (result.code, words in result.err) == (1, True)


def test_a_price_holds_until_an_entry_changes_it(source):
    settings = "[[prices]]\nsince = 2025-01-01\ncore_hour = 2\n[[prices]]\nsince = 2025-06-01\ngpu_hour = 5"
    assert pick(report("usage", *source(finished(HOUR, 9, RequestGPUs=1), settings=settings)), "cost") == [7]


def test_a_price_for_an_unknown_group_is_named(source):
    assert "a price for the group phys.students, which no" in succeed("report", "usage", *source(finished(9, 9))).out


def test_the_case_of_a_groups_name_makes_no_difference(source):
    groups = ("Phys", "phys", "PHYS.Students", "phys.students")
    ads = [finished(100 * HOUR, 9, n, AcctGroup=group, ExitCode=1) for n, group in enumerate(groups, 1)]
    place = source(*ads, running(100 * HOUR, 5, AcctGroup="pHYS"))
    by_group = [("Phys", 300, 6), ("Phys.Students", 200, 0.2)]
    assert pick(report("usage", "--by", "group", *place), "group", "core_hours", "cost") == by_group
    assert pick(report("usage", "--group", "PHYS", *place), "core_hours") == [300]
    assert pick(report("usage", "--group", "phys", "--subgroups", *place), "core_hours") == [500]
    for name, *options in (["failures", "--by", "group"], ["efficiency", "--by", "group"], ["jobs"], ["shares"]):
        assert set(pick(report(name, *options, *place), "group")) == {"Phys", "Phys.Students"}, name
    assert pick(report("running", "--group", "phys", *place), "group") == ["Phys"]


def test_two_ledgers_that_spell_a_group_differently_have_one(tmp_path):
    for n, group in enumerate(("chem", "Chem"), 1):
        succeed(
            "import", save(tmp_path / "ads", finished(HOUR, 9, n, AcctGroup=group)), "--state-dir", tmp_path / group
        )
    both = "--state-dir", tmp_path / "chem", "--state-dir", tmp_path / "Chem"
    assert pick(report("usage", "--by", "group", *both), "group", "core_hours") == [("chem", 2)]


@pytest.mark.parametrize(
    ("days", "mark"),
    [
        (["02-27", "03-15", "04-02"], "Complete"),
        (["03-01", "03-15", "04-02"], "Incomplete: the records begin on 2026-03-01"),
        (["02-27", "03-15", "03-31"], "Incomplete: the records end on 2026-03-31"),
        (["02-26", "02-27"], "Incomplete: the records end on 2026-02-27"),
    ],
)
def test_every_form_of_a_statement_says_whether_the_records_cover_its_period(source, days, mark):
    starts = [unix(f"2026-{day}T12:00Z") for day in days]
    place = source(*(finished(HOUR, 9, n, start, RequestMemory=1) for n, start in enumerate(starts, 1)))
    for options in (["--format", "json"], ["--format", "csv"], ["--format", "csv", "--section", "charges"], []):
        result = cli("report", "usage", "--owner", "alice", *MARCH, *place, *options)
        assert result.code == (0 if mark == "Complete" else 3)
        assert mark in result.out if options or result.code else "incomplete" not in result.out.lower()


def test_a_statement_lacks_a_schedd_that_began_late_or_fell_silent(tmp_path):
    (config := tmp_path / "c.toml").write_text(PRICES)
    statement = "report", "usage", "--owner", "alice", *MARCH, "--config", config, "--state-dir", tmp_path
    with StandInPool("steady", "silent", "late", "new") as pool:
        for day, listed in (
            ("02-27", "steady silent"),
            ("03-20", "steady silent late new"),
            ("04-02", "steady late new"),
        ):
            pool.time = unix(f"2026-{day}T12:00Z")
            for name, schedd in pool.schedds.items():
                schedd.is_listed, schedd.error = name in listed, None if name in listed else KeyError()
                if day == "03-20":
                    schedd.retire(
                        finished(9, 9, 1 if name == "new" else 70, pool.time - 99, schedd=name, RequestMemory=1)
                    )
            with pool.daemon(tmp_path) as daemon:
                daemon.poll_all(is_last=False)
        assert [line for line in cli(*statement).out.splitlines() if line.startswith("Incomplete")] == [
            "Incomplete: the records of late begin after the period does.",
            "Incomplete: silent was last read on 2026-03-20 13:00:00.",
        ]
        succeed(*statement, "--schedd", "steady")


def test_job_and_report_jobs_give_one_energy_when_the_settings_have_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("CONDORMETER_ENERGY_DEFAULT_WATTS_PER_CORE", "10")
    succeed("import", save(tmp_path / "ads", finished(HOUR, 9)))
    monkeypatch.setenv("CONDORMETER_ENERGY_PUE", "2")
    for watt_hours in (10, 20):
        rows = [
            json.loads(succeed("job", "1.0", "--section", name, "--format", "json").out) for name in ("job", "runs")
        ]
        assert [answer[0]["energy_wh"] for answer in (*rows, report("jobs"))] == [watt_hours] * 3
        succeed("recompute")


def test_a_statement_lacks_an_imported_schedd_that_begins_or_ends_inside_it(tmp_path):
    (config := tmp_path / "c.toml").write_text(PRICES)
    days = {"whole": ("02-20", "03-10", "04-05"), "late": ("03-10", "04-05"), "early": ("02-20", "03-10")}
    ads = [
        finished(9, 9, 70 + n, unix(f"2026-{day}T12:00Z"), schedd=name, RequestMemory=1)
        for name, own in days.items()
        for n, day in enumerate(own)
    ]
    bill = "report", "usage", *MARCH, "--config", config, "--from", save(tmp_path / "ads", *ads), "--format", "json"
    assert cli(*bill, "--owner", "alice", "--schedd", "whole").code == 0
    assert pick(json.loads(cli(*bill).out), "completeness") == [
        "Incomplete: the records of early end before the period does. "
        "Incomplete: the records of late begin after the period does."
    ]
