"""The command line, run in this process."""

import io
import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing, redirect_stderr, redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from condormeter.cli.main import main

ROOT = Path(__file__).parent.parent
HOSTILE_TEXTS = [
    'a b,c=d"e',
    "ends in a backslash\\",
    "two\nlines\r",
    "\x1b[2J[red]",
    "<script>alert(1)</script>",
    "=cmd|'/c calc'!A1",
    "'; DROP TABLE runs; --",
    "%s %d {0} $x$",
    "é世界😀",
    "x" * 70_000,
]


class Result(NamedTuple):
    code: int
    out: str
    err: str


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch.object(sys, "argv", ["condormeter", *map(str, arguments)]),
    ):
        try:
            main()
        except SystemExit as ended:
            code = ended.code or 0
    return (
        Result(1, out.getvalue(), err.getvalue() + code)
        if isinstance(code, str)
        else Result(code, out.getvalue(), err.getvalue())
    )


def succeed(*arguments):
    result = cli(*arguments)
    assert result.code == 0, result.err
    return result


def report(name, *arguments):
    return json.loads(succeed("report", name, *arguments, "--format", "json").out)


def unix(iso_time):
    return int(datetime.fromisoformat(iso_time).timestamp())


def pick(rows, *keys):
    return [tuple(row[key] for key in keys) if keys[1:] else row[keys[0]] for row in rows]


def need(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed, and installing needs root")


def make_recheck_due(state_dir):
    """As if a day had passed since InfluxDB's recent points were last compared with the ledger."""
    with closing(sqlite3.connect(state_dir / "ledger.sqlite3")) as ledger, ledger:
        ledger.execute("UPDATE influx_state SET rechecked_time = strftime('%s') - 86400")


def copy_ledger(state_dir, target):
    """By the method that docs/operations.md gives for a backup."""
    target.mkdir()
    with closing(sqlite3.connect(state_dir / "ledger.sqlite3")) as ledger:
        ledger.execute("VACUUM INTO ?", [str(target / "ledger.sqlite3")])
    return target


def need_root():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs root, for a chroot, a mount or another user")


def without_rollups(state_dir, target):
    """A copy of the ledger whose cache an administrator has dropped."""
    with closing(sqlite3.connect(copy_ledger(state_dir, target) / "ledger.sqlite3")) as ledger:
        for (name,) in ledger.execute(
            "SELECT name FROM sqlite_master WHERE sql LIKE '%(level, first_time,%'"
        ).fetchall():
            ledger.execute(f"DROP TABLE {name}")
    return target
