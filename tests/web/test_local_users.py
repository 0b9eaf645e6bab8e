"""Who sees what among the accounts of the server's own machine."""

import json
import shutil
import subprocess

import pytest

from dev.made_up import finished, save
from dev.servers import Web
from tests.helpers import ROOT, cli, need, need_root, pick, succeed

# These are accounts that every Debian has.
OWNERS = ["games", "mail", "news"]
AS_NEWS = "-H", "X-Remote-User: news"


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    need_root()
    need("curl")
    directory = tmp_path_factory.mktemp("local")
    ads = (finished(60, 9, n, Owner=owner) for n, owner in enumerate(OWNERS, 1))
    succeed("import", save(directory / "ads", *ads), "--state-dir", directory / "state")
    shutil.chown(directory / "state/ledger.sqlite3", group="man")
    return directory / "state"


def owners_seen(server, user, *options):
    command = ["curl", "--silent", "--noproxy", "*", *options, f"{server.url}/api/v1/reports/jobs"]
    answer = json.loads(subprocess.check_output(command, user=user, cwd="/"))
    return pick(answer, "owner") if isinstance(answer, list) else answer["error"]


def test_a_reader_is_known_by_their_account(state_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_WEB_ADMINS", "mail")
    with Web(tmp_path, "--state-dir", state_dir) as server:
        assert [owners_seen(server, user) for user in ("root", "mail", "man")] == [OWNERS] * 3
        assert [owners_seen(server, user, *AS_NEWS) for user in ("games", "nobody")] == [["games"], []]
        assert "No account" in owners_seen(server, 54321)


def test_only_the_proxy_may_name_another_user(state_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_WEB_USER_HEADER", "X-Remote-User")
    monkeypatch.setenv("CONDORMETER_WEB_SOCKET", str(path := tmp_path / "socket"))
    with Web(tmp_path, "--state-dir", state_dir) as server:
        assert [owners_seen(server, user, *AS_NEWS) for user in ("www-data", "games")] == [["news"], ["games"]]
        assert "has not said who" in owners_seen(server, "www-data")
        assert owners_seen(server, "root", "--unix-socket", path, *AS_NEWS) == ["news"]
        assert path.stat().st_mode & 0o777 == 0o660


def test_admins_never_leave_the_pages_open_to_all(state_dir, monkeypatch):
    monkeypatch.setenv("CONDORMETER_WEB_ADMINS", "mail")
    monkeypatch.setenv("CONDORMETER_WEB_OPEN_TO_ALL", "true")
    assert "everybody would see" in cli("serve", "--state-dir", state_dir).err


def test_the_pools_totals_do_not_name_anothers_doubtful_job(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_WEB_USER_HEADER", "X-User")
    with Web(tmp_path, "--from", ROOT / "tests/cases/run-that-never-was/input") as site:
        pages = {name: site.ask("capacity?since=2020-01", {"X-User": name}).text for name in ("alice", "mallory")}
    assert ("Doubt about job" in pages["alice"], "alice" in pages["mallory"]) == (True, False)
