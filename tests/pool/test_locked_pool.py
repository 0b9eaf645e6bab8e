"""HTCondor 23.9 with the drop-in, on a pool that demands a token for READ."""

import pytest

from dev.daemon import Daemon
from dev.pool import AP1, Pool
from dev.scenarios.jobs import Job
from tests.helpers import ROOT, pick

# The daemon under test is outside the pool's root, so FS authentication cannot work for it.
LOCKED = """
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS IDTOKENS
ALLOW_READ = condormeter@pool.test alice@* condor@* root@*
"""


@pytest.fixture(scope="module")
def pool():
    with Pool("23", LOCKED + (ROOT / "config/99-condormeter.conf").read_text()) as pool:
        Job(pool, "retried", "0:2=1,0:2", "max_retries = 1").finish()
        yield pool


def test_without_a_token_check_names_the_fix(pool, tmp_path):
    daemon = Daemon(tmp_path, pool.address)
    done = daemon.command("check")
    assert (done.returncode, "FAIL  collector" in done.stdout, "condor.token_file" in done.stdout) == (1, True, True)
    assert daemon.command("run", "--once").returncode == 1


def test_check_as_the_service_does_not_rely_on_fs_authentication(tmp_path):
    """Here FS works from outside the pool's root too. Under the unit, PrivateTmp would prevent it."""
    config = f"{LOCKED}FS_LOCAL_DIR = $(POOL_DIR)/work\nALLOW_READ = *@pool.test\nDAEMON_LIST = MASTER COLLECTOR SCHEDD"
    with Pool("25", config, daemon_ads=1) as pool:
        daemon = Daemon(tmp_path, pool.address)
        assert "ok    collector" in daemon.command("check", "--user", "root").stdout
        assert "FAIL  collector" in daemon.command("check", "--user", "nobody").stdout


def test_a_read_only_token_is_enough(pool, tmp_path):
    token = pool.run("condor_token_create", "-identity", "condormeter@pool.test", "-authz", "READ")
    (tmp_path / "token").write_bytes(token.replace("\n", "\r\n").encode("utf-8-sig"))
    daemon = Daemon(tmp_path, pool.address, condor_token_file=tmp_path / "token", log_level="debug")
    checked = daemon.command("check")
    assert checked.returncode == 0, checked.stdout
    assert f"schedd {AP1}: epoch history has 2 records" in checked.stdout
    assert token.strip() not in daemon.once().stderr
    assert pick(daemon.report("runs"), "outcome", "basis") == [("failed", "measured"), ("completed", "measured")]
