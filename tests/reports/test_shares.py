from pytest import approx

from dev.made_up import HOUR, T0, job, running
from dev.stand_in import StandInPool
from tests.helpers import pick, report, succeed


def watch(state_dir, accounting_ads, ads):
    with StandInPool() as pool, pool.daemon(state_dir) as daemon:
        pool.accounting_ads, pool.slot_ads = accounting_ads, [{"Name": "a", "Machine": "a", "Cpus": 40}]
        pool.schedds["ap"].put(*ads)
        for pool.time in range(T0, T0 + 4 * HOUR + 1, HOUR // 6):
            daemon.poll_all(is_last=False)
    return "--state-dir", state_dir, "--since", T0, "--until", T0 + 4 * HOUR


def test_who_waited_while_below_quota(tmp_path):
    quotas = {"<none>": 40, "PHYS": 20, "phys.theory": 5, "bio": 10}
    ads = [running(0, 1, AcctGroup="phys", RequestCpus=2), running(0, 2, AcctGroup="phys.theory", RequestCpus=6)]
    ads += [running(0, 3, AcctGroup="bio", RequestCpus=30)]
    ads += [job(n, JobStatus=1, AcctGroup=name, RequestCpus=16) for n, name in ((4, "phys"), (5, "bio"))]
    accounting = [{"Name": name, "IsAccountingGroup": True, "SubtreeQuota": cores} for name, cores in quotas.items()]
    place = watch(tmp_path, accounting, ads)
    assert pick(report("shares", *place), "group", "quota_cores", "used_cores", "waiting_cores", "short_cores") == [
        ("bio", approx(10), approx(30), approx(16), 0),
        ("PHYS", approx(20), approx(8), approx(16), approx(12)),
        ("PHYS.theory", approx(5), approx(6), 0, 0),
    ]
    text = succeed("report", "shares", *place).out
    assert "PHYS waited while below quota for 4.0 hours, and went without 12.0 cores" in text
    assert "bio waited" not in text
    assert pick(report("shares", *place, "--group-depth", 1), "group") == ["bio", "PHYS"]


def test_days_before_the_records_began_lower_no_mean(tmp_path):
    accounting = [{"Name": "phys", "IsAccountingGroup": True, "SubtreeQuota": 20}]
    place = watch(tmp_path, accounting, [running(0, 1, AcctGroup="phys", RequestCpus=5)])
    rows = report("shares", *place, "--since", T0 - 7 * 24 * HOUR)
    assert pick(rows, "used_cores", "quota_share") == [(approx(5), approx(0.25))]


def test_a_pool_without_groups_is_shown_by_owner(tmp_path):
    accounting = [
        {"Name": f"{name}@x", "AccountingGroup": "<none>", "SubmitterShare": 0.5} for name in ("alice", "bob")
    ]
    ads = [running(0, 1, RequestCpus=36, QDate=T0 - 90), job(2, JobStatus=1, Owner="bob", RequestCpus=8)]
    rows = report("shares", *watch(tmp_path, accounting, ads))
    assert pick(rows, "owner", "quota_cores", "used_cores", "short_cores") == [
        ("alice", approx(20), approx(36), 0),
        ("bob", approx(20), 0, approx(8)),
    ]


def test_an_owner_has_the_shares_of_the_names_that_the_jobs_go_by(tmp_path):
    shares = {"phys.project7": 0.5, "nice-user.alice": 0.1, "carol": 0.4, "gone": 0.3}
    accounting = [{"Name": f"{name}@x", "SubmitterShare": share} for name, share in shares.items()]
    ads = [
        running(0, 1, RequestCpus=10, AccountingGroup="phys.project7"),
        running(0, 2, RequestCpus=4, AccountingGroup="nice-user.alice"),
        running(0, 3, RequestCpus=5, Owner="bob", AccountingGroup="phys.project7"),
        running(0, 4, RequestCpus=4, Owner="carol"),
    ]
    rows = report("shares", *watch(tmp_path, accounting, ads), "--by", "owner")
    assert pick(rows, "owner", "quota_cores", "quota_share") == [
        ("alice", approx(14), approx(1)),
        ("bob", approx(10), approx(0.5)),
        ("carol", approx(16), approx(0.25)),
    ]
