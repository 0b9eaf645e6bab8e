"""The commands that install the service, and try it."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from condormeter.cli.common import InfluxFlags, Place, Pools, with_option_groups
from condormeter.errors import CondormeterError
from condormeter.text import printable

if TYPE_CHECKING:
    from condormeter.service.setup.files import Answers, Record


@with_option_groups
def check(
    place: Place,
    influx: InfluxFlags,
    pools: Pools = None,
    no_pool: Annotated[bool, Option("--no-pool", help="Try everything but HTCondor.")] = False,
    user: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="For root: try as the unit would run with this user, by default condormeter; or as root.",
        ),
    ] = None,
) -> None:
    """Try the settings, the pool and InfluxDB. For what fails, it names the fix."""
    raise typer.Exit(int(_has_faults(place, influx, pools, user, no_pool=no_pool)))


def _has_faults(place: Place, influx: InfluxFlags, pools: list[str] | None, user: str | None, *, no_pool: bool) -> bool:
    from condormeter.service.account import choose_account
    from condormeter.service.check import check as try_everything
    from condormeter.settings.loading import find_config_file
    from condormeter.sources.pool.collector import local_pool

    if account := choose_account(user):
        account.adopt_environment()
    settings, has_failed = place.settings(pools=pools, influx=influx.section), False
    is_influx_alone = no_pool or bool(influx.influx_url and not settings.pools and not local_pool())
    for result in try_everything(settings, account, find_config_file(place.config), asks_pool=not is_influx_alone):
        print(printable(f"{result.level:<4}  {result.subject}: {result.text}"), flush=True)
        has_failed |= result.level == "FAIL"
    return has_failed


@with_option_groups
def setup(
    influx: InfluxFlags,
    pools: Pools = None,
    influx_org: Annotated[str | None, Option(metavar="NAME", help="InfluxDB 2 needs it.")] = None,
    influx_token_file: Annotated[Path | None, Option(metavar="FILE", help="InfluxDB's token, to copy.")] = None,
    condor_token_file: Annotated[Path | None, Option(metavar="FILE", help="The pool's token, to copy.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what it would do, and change nothing.")] = False,
    no_start: Annotated[bool, Option("--no-start", help="Leave the services alone.")] = False,
    root: Annotated[Path, Option(metavar="DIR", help="Only write the files, below this directory.")] = Path("/"),
) -> None:
    """Install and start the service, as root. Run it again after an upgrade: it keeps what you have changed."""
    from condormeter.service.setup.files import Answers, under
    from condormeter.service.setup.installation import Installation
    from condormeter.settings.loading import SYSTEM_CONFIG
    from condormeter.settings.types import read_secret

    site = Installation(root.resolve(), lambda line: print(printable(line), flush=True), is_dry_run=dry_run)
    given, place = (
        Answers(pools or [], influx.influx_url, influx.influx_bucket, influx_org),
        Place(under(site.root, SYSTEM_CONFIG)),
    )
    files = {"influx-token": influx_token_file, "condor-token": condor_token_file}
    secrets = {name: read_secret(path) + "\n" for name, path in files.items() if path}
    answers = _answers(given, site.record, place, secrets, may_ask=sys.stdin.isatty() and not dry_run)
    site.make_account()
    site.write_files(answers, secrets)
    if site.has_systemd and not no_start:
        site.start()
    if dry_run:
        return
    site.tell_of_the_other_files()
    if not site.is_system:
        return
    print()
    has_faults, web = _has_faults(place, InfluxFlags(), None, None, no_pool=False), place.settings().web
    if no_start or not site.has_systemd:
        cause = "" if no_start else ", as systemd does not run here"
        print(f"\nNothing was started{cause}. As the user condormeter, run `condormeter run` and `condormeter serve`.")
    print(f"\nThe pages are at {web.url or f'http://localhost:{web.port}/'}")
    if has_faults:
        raise CondormeterError(f"mend what has failed, in {SYSTEM_CONFIG} or as it says. Then run setup again")


def _answers(given: "Answers", record: "Record", place: Place, secrets: dict[str, str], *, may_ask: bool) -> "Answers":
    """Flags come first, then the last setup's answers, then HTCondor's configuration. Only the rest is asked for."""
    from msgspec import structs

    from condormeter.service.setup.files import checksum
    from condormeter.settings.loading import SYSTEM_CONFIG
    from condormeter.sources.pool.collector import local_pool

    flags = {name: value for name, value in structs.asdict(given).items() if value}
    answers = structs.replace(record.answers or given, **flags)
    if place.config and place.config.exists():
        settings, is_ours = (
            place.settings(),
            record.checksums.get(str(SYSTEM_CONFIG)) == checksum(place.config.read_bytes()),
        )
        for name, value in flags.items():
            section, key = (settings, name) if name == "pools" else (settings.influx, f"influx.{name}")
            if not is_ours and value != getattr(section, name):
                raise CondormeterError(f"{SYSTEM_CONFIG} has been changed by hand, so set {key} there")
    elif not (answers.pools or local_pool() or may_ask):
        raise CondormeterError("this host's HTCondor configuration names no pool; give --pool")
    else:
        answers.pools = answers.pools or [
            local_pool() or typer.prompt("The pool's central manager, as HOST or HOST:PORT")
        ]
        if may_ask and not given.url:
            answers.url = typer.prompt("InfluxDB's URL, or nothing to do without", "", show_default=False).strip()
        if may_ask and answers.url and not given.url and "influx-token" not in secrets:
            answers.org = (
                answers.org or typer.prompt("Its organization, if it is version 2", "", show_default=False).strip()
            )
            secrets["influx-token"] = typer.prompt(
                "Its token, if it needs one", "", hide_input=True, show_default=False
            )
    # This refuses a wrong answer before anything is written.
    Place(Path(os.devnull)).settings(pools=answers.pools, influx={"url": answers.url or None})
    return answers
