"""Months side by side, and their statements by mail."""

import pytest
from pytest import approx

from dev.made_up import DAY, HOUR, T0, finished, save
from tests.helpers import cli, pick, report, succeed
from tests.mailserver import mailserver

SETTINGS = """
[billing]
currency = "EUR"
issuer = "Research Computing\\nMain Street 1"
references = {{ phys = "Cost centre 4711" }}
[[prices]]
since = 2020-01-01
core_hour = 0.333
[mail]
host = "127.0.0.1"
port = {port}
sender = "rc@a.org"
group_contacts = {{ "phys*" = ["pi@a.org"], "phys.lab" = ["lab@a.org"], bio = ["bio@a.org"] }}
"""


def used(cluster, day, cores, group):
    return finished(HOUR, HOUR, cluster, T0 + day * DAY, RequestCpus=cores, AcctGroup=group)


USED = [used(1, -9, 1, "phys"), used(2, 5, 10, "phys"), used(3, 40, 15, "phys"), used(4, 41, 4, "phys.lab")]


@pytest.fixture
def place(tmp_path):
    with mailserver() as (server, mails):
        (config := tmp_path / "c.toml").write_text(SETTINGS.format(**server))
        yield ("--config", config, "--state-dir", tmp_path / "state"), mails


def test_whole_months_are_compared_and_cost_what_their_statements_do(place, tmp_path):
    flags, _ = place
    succeed("import", save(tmp_path / "h", *USED, used(5, 65, 1, "bio")), *flags)
    rows = [row for row in report("months", *flags) if row["group"] == "phys"]
    assert pick(rows, "month", "is_whole", "core_hours", "core_hours_change", "cost_change") == [
        ("2025-12", False, 1, None, None),
        ("2026-01", True, 10, None, None),
        ("2026-02", True, 15, 5, approx(5 * 0.333, abs=0.01)),
        ("2026-03", False, 0, None, None),
    ]
    statement = report("usage", *flags, "--group", "phys", "--since", "2026-02", "--until", "2026-03")
    assert pick(statement, "cost") == [rows[2]["cost"]]
    assert "2026-02 came to 6.33 EUR, after 3.33 EUR in 2026-01 (+90%)." in succeed("report", "months", *flags).out


def test_a_statement_is_mailed_once_and_only_when_its_month_is_complete(place, tmp_path):
    flags, mails = place
    succeed("import", save(tmp_path / "h", *USED), *flags)
    early = cli("statements", "--month", "2026-02", *flags)
    assert (early.code, "the records end on" in early.err, mails) == (3, True, [])
    succeed("import", save(tmp_path / "h", used(5, 65, 1, "bio")), *flags)
    for _ in range(2):
        succeed("statements", "--month", "2026-02", *flags)
    assert [(to, mail["Subject"]) for to, mail in mails] == [
        (["pi@a.org"], "Statement for phys and its subgroups, February 2026"),
        (["lab@a.org"], "Statement for phys.lab and its subgroups, February 2026"),
    ]
    page, table = mails[0][1].iter_attachments()
    assert (page.get_filename(), table.get_filename()) == ("statement_phys_2026-02.html", "statement_phys_2026-02.csv")
    for text in ("Total: 6.33 EUR", "Cost centre 4711", "Main Street 1", "2026-02-01 to 2026-02-28", "Statement no."):
        assert text in page.get_content()
        assert text in mails[0][1].get_body().get_content()
