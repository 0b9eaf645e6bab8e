"""What people come to the pages for, done in Chromium."""

import csv
import re
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from condormeter.ledger.opening import open_ledger
from condormeter.text import iso_time
from dev.made_up import DAY, finished, save
from dev.made_up_pool import SLOW_HOST
from dev.servers import Web
from tests.helpers import HOSTILE_TEXTS, pick, report, unix

PAGES = [
    "",
    "efficiency",
    "running",
    "jobs",
    "runs",
    "failures",
    "hosts",
    "dag",
    "usage",
    "shares",
    "capacity",
    "alerts",
]
PAGES += ["waiting", "sizes", "savings", "months", "daemons", "project?project=align"]
PAGES += ["owner?owner=theory1", "group?group=physics", "batch?batch=train-final", "host?host=node07", "search?q=ics"]
NOTHING_IS_CUT = "[...document.querySelectorAll('.scroll, td')].every(box => box.scrollWidth <= box.clientWidth + 1)"


def assert_usable(tab):
    violations = Axe().run(tab).response["violations"]
    assert [
        (tab.url, violation["id"], violation["nodes"][0]["html"])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
    ] == []
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth"), tab.url
    assert tab.viewport_size["width"] > 700 or tab.evaluate(NOTHING_IS_CUT), tab.url


def card(tab, heading):
    return tab.locator("section", has=tab.get_by_role("heading", name=heading))


def test_from_the_pools_waste_to_the_line_for_a_submit_file(tab, site):
    """The made-up theory1 asks for 8 cores and keeps 12% of them busy."""
    tab.goto(site.url)
    card(tab, "The worst waste").get_by_role("link", name="theory1").click()
    expect(tab.locator("h1")).to_have_text("Owner theory1")
    card(tab, "Batches").locator("a[href^='./batch']").first.click()
    card(tab, "Recent jobs").locator("tr", has_text="completed").locator("a[href^='./job?']").first.click()
    expect(tab.locator("pre")).to_have_text("request_cpus = 1")
    assert_usable(tab)
    assert " to " in tab.locator("figure.lanes rect title").last.text_content()


def test_from_an_alert_to_its_host(tab, site):
    tab.goto(site.url)
    card(tab, "Alerts").locator("tr", has_text="slow_host").get_by_role("link").click()
    expect(tab.locator("h1")).to_have_text(f"Host {SLOW_HOST}")
    expect(card(tab, "Beside other hosts")).to_contain_text("slow")


def test_a_statement_is_downloaded(tab, site, demo_config, tmp_path):
    tab.goto(f"{site.url}/usage")
    for label, text in (("Before", "yesterday"), ("Group", "physics")):
        tab.get_by_role("textbox", name=label).fill(text)
    first_time = unix(report("runs", "--config", demo_config)[0]["end_time"])
    tab.get_by_role("textbox", name="From").fill(since := iso_time(first_time + DAY)[:10])
    tab.get_by_label("Subgroups").check()
    tab.get_by_role("button", name="Show").click()
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download this statement").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    rows = report(
        "usage", "--config", demo_config, "--group", "physics", "--subgroups", "--since", since, "--until", "yesterday"
    )
    tab.goto(path.as_uri())
    expect(tab.locator(".verdict")).to_contain_text(f"Total: {sum(pick(rows, 'cost')):,.2f} EUR")
    assert_usable(tab)


def test_a_table_is_sorted_paged_and_downloaded(tab, site, demo_config):
    rows = report("runs", "--config", demo_config, "--owner", "physics1")
    longest_first = sorted(pick(rows, "wall_seconds"), reverse=True)
    tab.goto(f"{site.url}/runs?owner=physics1")
    tab.get_by_role("link", name="Wall", exact=True).click()
    tab.get_by_role("link", name="Next").click()
    job_id = tab.locator("tbody a").first.inner_text()
    assert (job_id, longest_first[50]) in pick(rows, "job_id", "wall_seconds")
    with tab.expect_download() as download:
        tab.get_by_role("link", name="CSV").click()
    with Path(download.value.path()).open() as file:
        assert [float(row["wall_seconds"]) for row in csv.DictReader(file)] == longest_first


def test_search_and_the_what_if_form_by_keyboard(tab, site):
    tab.goto(site.url)
    for text, title in (("VISION2", "Owner vision2"), ("train-final", "Batch train-final"), ("node07", "Host node07")):
        tab.get_by_role("searchbox").fill(text)
        tab.keyboard.press("Enter")
        expect(tab.locator("h1")).to_have_text(title)
    tab.goto(f"{site.url}/dag")
    tab.locator(".found a").last.press("Enter")
    expect(tab.locator("main")).to_contain_text("Critical path")
    assert_usable(tab)
    tab.goto(f"{site.url}/capacity")
    tab.get_by_label("Add machines").fill("3x16:64")
    tab.keyboard.press("Enter")
    expect(tab.locator("tr", has_text="+3x16:64").first).to_contain_text(str(12 * 16 + 5 * 32 + 3 * 16))
    assert_usable(tab)


def test_the_first_page_refreshes_and_says_when_it_cannot(tab, site):
    tab.clock.install()
    tab.goto(site.url)
    tab.locator("h1").evaluate("heading => heading.textContent = 'old'")
    tab.clock.fast_forward(31_000)
    expect(tab.locator("h1")).to_have_text("The pool now")
    tab.context.set_offline(True)
    tab.clock.fast_forward(31_000)
    expect(tab.get_by_role("alert")).to_contain_text("does not answer")
    tab.complaints[:] = [complaint for complaint in tab.complaints if "ERR_INTERNET_DISCONNECTED" not in complaint]


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1440, "light")])
def test_every_page_is_accessible(tab, site, width, scheme):
    tab.set_viewport_size({"width": width, "height": 800})
    tab.emulate_media(color_scheme=scheme)
    for page in PAGES:
        assert tab.goto(f"{site.url}/{page}").ok
        assert_usable(tab)


def test_every_page_of_an_empty_ledger_says_something(tab, tmp_path):
    with open_ledger(tmp_path):
        pass
    with Web(tmp_path, "--state-dir", tmp_path) as empty:
        for page in PAGES:
            assert tab.goto(f"{empty.url}/{page}").ok
            assert re.search(r"\b(No|Nothing|nothing|no)\b.*\.", tab.locator("main").inner_text()), page


def test_owners_texts_stay_text_and_their_links_lead_to_them(tab, tmp_path):
    ads = [finished(7200, 60, n, JobBatchName=text, RequestCpus=4) for n, text in enumerate(HOSTILE_TEXTS, 1)]
    with Web(tmp_path, "--from", save(tmp_path / "ads.json", *ads)) as server:
        tab.goto(f"{server.url}/efficiency?by=batch")
        assert tab.get_by_role("link", name="<script>alert(1)</script>").count() == 1
        addresses, found = (
            tab.locator("a[href^='./batch']").evaluate_all("links => links.map(link => link.href)"),
            set(),
        )
        for address in addresses:
            tab.goto(address)
            found.add(card(tab, "Recent jobs").locator("tbody a").first.inner_text())
    assert found == {f"{n}.0" for n in range(1, len(ads) + 1)}
