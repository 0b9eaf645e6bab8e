"""What follows from a declaration, and what a test must name if it is missing."""

import gzip
import json
import re
from itertools import islice

import classad2
import pytest

from condormeter.model.declaration import facts_of, fields_of
from condormeter.model.facts import Job, Record, Run, Usage
from condormeter.model.running.jobs import follow
from condormeter.model.runs.evidence import AD_FACTS, Source
from condormeter.model.runs.reconcile import Policy
from condormeter.settings.ad_options import AdOptions
from condormeter.settings.sections import FIXED_NAMES
from condormeter.sources.ad_values import read_values
from condormeter.sources.ads import AdReader
from condormeter.sources.pool.queue import FIRST_RUN
from dev.made_up import finished, save
from dev.record import RECORDINGS
from tests.helpers import ROOT, pick, report, succeed


class Spy(dict):
    def __init__(self, values, asked):
        super().__init__(values)
        self.asked = asked

    def get(self, name, default=None):
        self.asked.add(name)
        return super().get(name, default)


def recorded_ads(*names):
    for path in (path for name in names for path in RECORDINGS.rglob(f"{name}.gz")):
        text = gzip.decompress(path.read_bytes()).decode()
        yield from classad2.parseAds(re.sub(r"(?m)^(\*\*\*|-- ).*", "", text))


def test_every_attribute_that_is_read_is_asked_of_the_schedd():
    reader, asked = AdReader(AdOptions()), set()
    for ad in recorded_ads("queue", "history"):
        source = Source.QUEUE if "ServerTime" in ad else Source.HISTORY
        reader.interpret(ad, Spy(read_values(ad, reader.wanted), asked), source)
    assert {name for name in asked if name and name[0] != "."} - reader.wanted == {"servertime"}


def test_the_shorter_query_for_first_runs_loses_nothing():
    reader, is_first_run, compared = AdReader(AdOptions()), classad2.ExprTree(FIRST_RUN), 0
    for ad in (ad for ad in recorded_ads("queue") if is_first_run.eval(ad)):
        names = [*reader.first_run_attributes, "ServerTime", "JobStatus", "JobUniverse"]
        projected = classad2.ClassAd({name: ad.lookup(name) for name in names if name in ad})
        short, whole = (follow(None, reader.read(version, Source.QUEUE), 0, 0, Policy()) for version in (projected, ad))
        assert short == whole
        compared += 1
    assert compared > 100


@pytest.mark.parametrize("fact", AD_FACTS.values(), ids=AD_FACTS)
def test_a_declared_attribute_reaches_json_influxdb_and_the_manual(tmp_path, influx, database, fact):
    path = save(tmp_path / "history", finished(100, 50, RequestGPUs=8, **{"RequestMemory": 3, fact.attribute.name: 3}))
    succeed("import", path, "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database)
    for rows in (report("runs", "--state-dir", tmp_path), influx.query(database, "SELECT * FROM condor_run")):
        assert pick(rows, fact.name) == [3 * fact.attribute.factor]
    assert f"| `{fact.name}` |" in (ROOT / "docs/schema.md").read_text()


def test_a_number_that_runs_and_jobs_share_says_how_it_adds_up():
    of_the_job_itself = {
        "dagman_id",
        "end_time",
        "exit_code",
        "exit_signal",
        "measured_core_seconds",
        "reason_code",
        "reason_subcode",
    }
    numbers = {
        name: field.fact for name, field in fields_of(Record).items() if field.fact and field.type in (int, float)
    }
    assert {name for name, fact in numbers.items() if fact.total is None} == of_the_job_itself


def test_a_sites_name_keeps_its_meaning_when_a_release_takes_it(tmp_path, influx, database, monkeypatch):
    later_names = sorted((facts_of(Run) | facts_of(Job) | facts_of(Usage)).keys() - FIXED_NAMES)
    assert later_names
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_TEXT_FIELDS", json.dumps(dict.fromkeys(later_names, '"ours"')))
    path = save(tmp_path / "history", finished(100, 50, DiskUsage=5, VacateReasonCode=1004))
    succeed("import", path, "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database)
    for name in ("run", "job"):
        for rows in (
            report(f"{name}s", "--state-dir", tmp_path),
            influx.query(database, f"SELECT * FROM condor_{name}"),
        ):
            assert {rows[0][key] for key in later_names} == {"ours"}


def test_an_ad_that_differs_in_any_attribute_shares_nothing_wrongly_with_the_one_before():
    options = AdOptions(tags={"kind": "Flavour"}, job_type_attribute="Step")
    reader = AdReader(options)
    for ad in islice(recorded_ads("history"), 0, 40, 13):
        for name in sorted(reader.wanted - {"jobstatus", "clusterid", "procid", "globaljobid"}):
            for value in (None, 11, 1, "a,b.c", 10**9):
                other = classad2.ClassAd(str(ad))
                other[name] = value
                reader.read(ad, Source.HISTORY)
                assert reader.read(other, Source.HISTORY) == AdReader(options).read(other, Source.HISTORY), name


@pytest.mark.parametrize("parts", ["split(Args)", "{Args}"])
def test_jobs_do_not_share_a_tag_that_a_list_gives(parts):
    reader, tags = AdReader(AdOptions(tags={"first": "Parts[0]"})), []
    for word in ("one", "two"):
        ad = classad2.ClassAd(finished(100, 50, Args=word))
        ad["Parts"] = classad2.ExprTree(parts)
        tags.append(reader.read(ad, Source.HISTORY).tags["first"])
    assert tags == ["one", "two"]
