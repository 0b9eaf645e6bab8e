"""`setup`, below a directory of the test's. tests/pool/test_systemd.py has it under a real systemd."""

import pytest

from condormeter.service.setup import files
from condormeter.settings.loading import load_settings
from tests.helpers import cli, succeed


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_a_dry_run_tells_what_the_real_one_does(tmp_path):
    (token := tmp_path / "token").write_text("s3cret\r\n", "utf-8-sig")
    flags = (
        "setup",
        "--root",
        tmp_path / "r",
        "--pool",
        'cm "x"',
        "--influx-url",
        "http://db:8086",
        "--influx-token-file",
        token,
    )
    planned = succeed(*flags, "--dry-run").out
    assert not (tmp_path / "r").exists()
    done = succeed(*flags).out
    assert done.startswith(planned.replace("would ", ""))
    assert "s3cret" not in done
    settings, secret = (
        load_settings(tmp_path / "r/etc/condormeter/condormeter.toml"),
        tmp_path / "r/etc/condormeter/influx-token",
    )
    assert (settings.pools, settings.influx.url, settings.web.url) == (['cm "x"'], "http://db:8086", None)
    assert (secret.read_text(), secret.stat().st_mode & 0o777) == ("s3cret\n", 0o600)
    folders = {name.split("/")[2] for name in contents(tmp_path / "r")}
    assert {"system", "htcondor", "grafana", "prometheus", "nginx"} <= folders


def test_an_upgrade_renews_what_is_untouched_and_keeps_the_rest(tmp_path, monkeypatch):
    succeed("setup", "--root", tmp_path, "--pool", "cm")
    changed = [
        "etc/condormeter/condormeter.toml",
        "etc/systemd/system/condormeter.service",
        "etc/condormeter/notify-urls",
    ]
    for name in changed:
        with (tmp_path / name).open("a") as file:
            file.write("# ours\n")
    before = contents(tmp_path)
    succeed("setup", "--root", tmp_path)
    assert contents(tmp_path) == before
    assert "changed by hand" in cli("setup", "--root", tmp_path, "--pool", "other").err

    def next_release(*arguments):
        return ((path, content + b"# new\n") for path, content in files.shipped_files(*arguments))

    monkeypatch.setattr("condormeter.service.setup.installation.shipped_files", next_release)
    succeed("setup", "--root", tmp_path)
    after = contents(tmp_path)
    assert [after[name] for name in changed] == [before[name] for name in changed]
    assert sorted(after.keys() - before.keys()) == ["etc/systemd/system/condormeter.service.new"]
    assert after["etc/condormeter/all-settings.toml"].endswith(b"# new\n")
    assert after["etc/systemd/system/condormeter-web.service"].endswith(b"# new\n")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "give --pool"),
        (("--pool", "http://cm"), "not a URL"),
        (("--pool", "cm", "--influx-url", "db"), "influx.url"),
    ],
)
def test_what_is_missing_or_wrong_is_named_before_anything_is_written(tmp_path, flags, cause):
    result = cli("setup", "--root", tmp_path, *flags)
    assert (result.code, cause in result.err, contents(tmp_path)) == (1, True, {})


def test_the_manuals_tables_can_be_added_to_the_settings(tmp_path):
    succeed("setup", "--root", tmp_path, "--pool", "cm", "--influx-url", "http://db:8086")
    with (path := tmp_path / "etc/condormeter/condormeter.toml").open("a") as file:
        file.write('[health]\nport = 9810\n[billing]\ncurrency = "EUR"\n')
    settings = load_settings(path)
    assert (settings.health.port, settings.billing.currency, settings.influx.url) == (9810, "EUR", "http://db:8086")
    assert "set influx.url there" in cli("setup", "--root", tmp_path, "--influx-url", "http://other").err


def test_a_damaged_record_is_named(tmp_path):
    succeed("setup", "--root", tmp_path, "--pool", "cm")
    (tmp_path / "etc/condormeter/.setup.json").write_text('{"answ')
    result = cli("setup", "--root", tmp_path)
    assert (result.code, ".setup.json is damaged" in result.err) == (1, True)


@pytest.mark.parametrize(("flags", "first_answers"), [((), ["cm"]), (("--pool", "cm"), [])])
def test_in_a_terminal_it_asks_once_for_what_no_flag_gives(tmp_path, monkeypatch, flags, first_answers):
    answers = [*first_answers, "http://db:8086", "lab", "s3cret"]
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda *_, **__: answers.pop(0))
    for _ in range(2):
        succeed("setup", "--root", tmp_path, *flags)
    settings = load_settings(tmp_path / "etc/condormeter/condormeter.toml")
    assert (settings.pools, settings.influx.url, settings.influx.org) == (["cm"], "http://db:8086", "lab")
    assert (tmp_path / "etc/condormeter/influx-token").read_text().strip() == "s3cret"
