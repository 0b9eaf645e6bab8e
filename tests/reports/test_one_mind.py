"""Files, a ledger in any state of its rollups, and the API give the same rows and findings."""

import json
import random
from urllib.parse import urlencode

import pytest
from pytest import approx

from condormeter.ledger.opening import open_ledger
from condormeter.ledger.recorder import Recorder
from condormeter.model.runs.evidence import Source
from condormeter.settings.loading import load_settings
from condormeter.sources.ads import AdReader
from dev.made_up import DAY, HOUR, T0, finished, save
from dev.servers import Web
from dev.stand_in import as_classad
from tests.helpers import pick, report, succeed, without_rollups

QUESTIONS = [
    *(("usage", {"by": by}) for by in ("owner", "project,month", "site,group", "host", "batch")),
    *(("efficiency", {"by": by}) for by in ("owner", "batch", "group", "project", "site")),
    *(("failures", {"by": by}) for by in ("cause", "host", "project,cause")),
    *(("hosts", {"by": by}) for by in ("host", "site")),
    *(("shares", {"by": by}) for by in ("group", "project")),
    *(("capacity", {"section": section}) for section in ("periods", "waits", "summary")),
    ("jobs", {"sort": "wall_seconds", "top": 5}),
]
NARROWINGS = [{}, {"where": "project=p1"}, {"host": "node1"}, {"group": "g0"}, {"where": "site=s1", "owner": "user1"}]


def made_up_pool(chance):
    """Batches of every kind of waste and failure, over two months. node1 fails whatever it gets in the second week."""
    for cluster in range(1, 41):
        owner, cores, gpus = chance.randrange(4), chance.choice([1, 1, 4, 16]), chance.choice([0, 0, 0, 1])
        seconds, efficiency = chance.choice([90, HOUR, 9 * HOUR, 2 * DAY]), chance.choice([0.02, 0.3, 0.97])
        batch = {"Owner": f"user{owner}", "AcctGroup": f"g{owner % 2}", "JobBatchName": f"b{chance.randrange(6)}"}
        batch |= {"ProjectName": chance.choice(["p1", "p2", None]), "QDate": T0 + chance.randrange(60 * DAY)}
        batch |= {"RequestCpus": cores, "RequestGPUs": gpus, "RequestMemory": chance.choice([2048, 64_000])}
        for proc in range(chance.randrange(3, 25)):
            host, start = chance.randrange(4), batch["QDate"] + chance.randrange(3 * HOUR)
            is_broken = host == 1 and 7 * DAY < start - T0 < 14 * DAY
            wall = 3 if is_broken else round(seconds * chance.uniform(0.5, 1.5))
            own = {"LastRemoteHost": f"slot1@node{host}", "MachineAttrGLIDEIN_Site0": f"s{host % 3}"}
            own |= {"ExitCode": 127 if is_broken else int(chance.random() < 0.1), "ResidentSetSize": 900_000}
            own |= {"GPUsAverageUsage": efficiency if gpus else None}
            yield finished(wall, round(wall * cores * efficiency), cluster, start, proc=proc, **batch | own)


@pytest.mark.parametrize("seed", range(3))
def test_every_source_gives_the_same_rows(seed, tmp_path):
    chance, state_dir = random.Random(seed), tmp_path / "state"
    chance.shuffle(ads := list(made_up_pool(chance)))
    history, rolled_up = save(tmp_path / "history", *ads), chance.randrange(len(ads) // 2, len(ads))
    succeed("import", save(tmp_path / "most", *ads[:rolled_up]), "--state-dir", state_dir)
    settings = load_settings(state_dir=state_dir)
    with open_ledger(state_dir) as ledger:  # The rest is newer than the rollups.
        reader = AdReader(settings.ad_options)
        rest = [reader.read(as_classad(ad), Source.HISTORY) for ad in ads[rolled_up:]]
        Recorder(ledger, settings.reconciling).record(rest, pool=ledger.value("SELECT pool FROM runs"), settle=True)
    bare, rows = without_rollups(state_dir, tmp_path / "bare"), 0
    with Web(tmp_path, "--state-dir", state_dir) as server:
        for name, parameters in QUESTIONS:
            since = T0 + chance.choice([0, chance.randrange(10 * DAY)])
            period = {"since": since, "until": since + chance.choice([31, 70]) * DAY}
            given = parameters | chance.choice(NARROWINGS) | period
            flags = [f"--{key}={value}" for key, value in given.items()]
            expected = report(name, "--from", history, *flags)
            answers = [report(name, "--state-dir", place, *flags) for place in (state_dir, bare)]
            for answer in (*answers, server.ask(f"api/v1/reports/{name}?{urlencode(given)}").json()):
                for row, expected_row in zip(answer, expected, strict=True):
                    for key, value in expected_row.items():
                        assert row[key] == approx(value, abs=1e-6), (name, given, key)
            rows += len(expected)
    assert rows > 3 * len(QUESTIONS)


def test_a_batch_has_one_finding_in_every_view(tmp_path):
    size = {"RequestCpus": 8, "JobBatchName": "scan", "ProjectName": "atlas"}
    ads = [finished(4 * HOUR, 4 * HOUR - 60, 7, T0 + proc * HOUR, proc=proc, **size) for proc in range(12)]
    source = "--from", save(tmp_path / "history", *ads)
    for job_id in ("7", "7.3"):
        rows = json.loads(succeed("job", job_id, *source, "--section", "findings", "--format", "json").out)
        assert pick(rows, "finding", "suggested_cores") == [("idle_cores", 1)]
    for by in ("owner", "batch", "project"):
        assert pick(report("efficiency", *source, "--by", by), "finding", "suggested_cores") == [("idle_cores", 1)]
    succeed("digest", *source, "--since", T0, "--until", T0 + DAY, "--out", tmp_path / "mails")
    assert "request_cpus = 1" in (tmp_path / "mails/alice.eml").read_text().replace("=3D", "=").replace("=\n", "")
