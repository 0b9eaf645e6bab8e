import os
import re
import tempfile
import tomllib
from pathlib import Path

import pytest
import typer

from condormeter.cli.main import app
from condormeter.errors import CondormeterError
from condormeter.settings.loading import load_settings
from condormeter.settings.sections import Settings
from condormeter.settings.types import SettingsSection
from tests.helpers import ROOT, cli, need_root, succeed

EXAMPLE = (ROOT / "config/condormeter.toml").read_text()


def test_the_example_has_every_setting_and_is_valid(tmp_path):
    text = re.sub(r"(?m)^# (?=\w+ = |\[\[)", "", EXAMPLE)
    (tmp_path / "all.toml").write_text(text)
    settings, given = load_settings(tmp_path / "all.toml"), tomllib.loads(text)
    assert given.keys() == Settings.model_fields.keys()
    for name, value in settings:
        if isinstance(value, SettingsSection):
            assert given[name].keys() == type(value).model_fields.keys()


def test_the_examples_defaults_are_the_real_ones(tmp_path):
    without_examples = re.sub(r"(?m)^## Example.*\n(?:## .*\n)*(# .*\n)(?:(?<=\]\]\n)(# .*\n)+)?", "", EXAMPLE)
    text = re.sub(r"(?m)^# (?!tags|\w+_fields|job_type_attribute)(?=\w+ = )", "", without_examples)
    (tmp_path / "defaults.toml").write_text(text)
    assert "grace_seconds = 3600" in text.splitlines()
    assert load_settings(tmp_path / "defaults.toml").model_dump() == load_settings().model_dump()


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_bytes(
        'interval_seconds = 1\r\nlog_level = "DEBUG"\r\n[influx]\r\nbucket = "a"\r\norg = "a"'.encode("utf-8-sig")
    )
    monkeypatch.setenv("CONDORMETER_INTERVAL_SECONDS", "2")
    monkeypatch.setenv("CONDORMETER_INFLUX_BUCKET", "b")
    settings = load_settings(tmp_path / "c.toml", interval_seconds=3, influx={"url": "http://c", "bucket": None})
    assert (settings.interval_seconds, settings.influx.bucket, settings.influx.org, settings.log_level) == (
        3,
        "b",
        "a",
        "debug",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[influx]\ntokn = "s3cret"', "influx.tokn: no such setting"),
        ("interval_seconds = -1", "interval_seconds: Input should be greater"),
        ('[influx]\nurl = "http://user:s3cret@host"', "influx.url: Value error, must hold no credentials"),
        ('[attributes]\ntags = { owner = "Owner" }', "the name 'owner' is taken"),
        ('[attributes]\ncores = "1 +"', "is not a ClassAd expression"),
        ('[alerts]\nnotify_urls = ["s3cret://x"]', "URL number 1 is not one"),
        ('[alerts]\nrules = ["stalled", "lazy"]', "there is no rule 'lazy'; choose from"),
        ("pools = [", "is not valid TOML"),
        pytest.param("pools = " + "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_shown(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    result = cli("check", "--config", tmp_path / "c.toml", "--state-dir", tmp_path)
    assert (result.code, message in result.out + result.err) == (1, True), result
    assert "s3cret" not in result.out + result.err


def test_a_misspelt_variable_is_named(monkeypatch):
    monkeypatch.setenv("CONDORMETER_INTERVAL", "5")
    monkeypatch.setenv("CONDORMETER_WEB_PROT", "5")
    for name, value in {"SERVICE_HOST": "10.0.0.1", "WEB_PORT": "tcp://10.0.0.1:80", "PORT_80_TCP_PORT": "80"}.items():
        monkeypatch.setenv(f"CONDORMETER_{name}", value)  # As Kubernetes does.
    lines = succeed("report", "runs", "--from", os.devnull, "--format", "json").err.splitlines()
    assert [line.split(": ")[1] for line in lines if "no such setting" in line] == [
        "CONDORMETER_INTERVAL",
        "CONDORMETER_WEB_PROT",
    ]


@pytest.mark.parametrize("closed", ["condormeter", "condormeter/condormeter.toml"])
def test_a_file_that_cannot_be_read_is_not_passed_over(monkeypatch, closed):
    need_root()
    with tempfile.TemporaryDirectory() as name:
        (home := Path(name)).chmod(0o755)
        (home / "condormeter").mkdir()
        (home / "condormeter/condormeter.toml").write_text('timezone = "Asia/Tokyo"')
        (home / closed).chmod(0o700)
        monkeypatch.setenv("XDG_CONFIG_HOME", name)
        monkeypatch.delenv("CONDORMETER_CONFIG")
        assert str(load_settings().timezone) == "Asia/Tokyo"
        os.setresuid(65534, 65534, 0)
        try:
            with pytest.raises(CondormeterError, match=r"cannot read .*condormeter\.toml: Permission denied"):
                load_settings()
        finally:
            os.setresuid(0, 0, 0)


def test_every_help_has_an_example():
    def paths(command, path):
        yield path
        for name in command.list_commands(None) if hasattr(command, "commands") else ():
            yield from paths(command.get_command(None, name), [*path, name])

    found = list(paths(typer.main.get_command(app), []))
    assert ["report", "dag"] in found
    for path in found:
        assert re.search("Example: (sudo )?condormeter", succeed(*path, "--help").out)
