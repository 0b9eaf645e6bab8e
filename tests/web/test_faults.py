"""Ways in which the pages have misled their readers, in Chromium."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from condormeter.access import Viewer
from condormeter.reports import large_pools
from condormeter.settings.sections import Settings
from condormeter.web.blocks import block_of
from condormeter.web.session import QUESTIONS, session
from dev.made_up import DAY, HOUR, T0, finished, save
from dev.servers import Web
from tests.helpers import pick, report, succeed
from tests.web.test_tasks import NOTHING_IS_CUT, PAGES, card

PRICES = '[billing]\ncurrency = "EUR"\n[[prices]]\nsince = 2020-01-01\ncore_hour = {}\n'


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Carol ran in January only. The others ran until June, and one DAG twice."""
    directory = tmp_path_factory.mktemp("small")
    (config := directory / "c.toml").write_text(PRICES.format(1))
    ads = [finished(HOUR, HOUR, 1234, T0 + DAY, Owner="carol", AcctGroup="bio")]
    ads += [
        finished(HOUR, HOUR, 100 + month, T0 + (31 * month + 1) * DAY, AcctGroup="phys", RequestCpus=1 + month)
        for month in range(6)
    ]
    node = {"DAGNodeName": "a", "DAGManNodesLog": "/w/my.dag.nodes.log", "schedd": "ap2"}
    ads += [
        finished(HOUR, HOUR, id_ + 1, T0 + id_ * DAY, QDate=T0 + id_ * DAY, DAGManJobId=id_, **node) for id_ in (10, 50)
    ]
    with Web(directory, "--from", save(directory / "history", *ads), "--config", config) as server:
        server.config = config
        yield server


def query_of(tab):
    return parse_qs(urlsplit(tab.url).query)


def test_back_shows_that_pages_filters(tab, site):
    tab.goto(f"{site.url}/jobs?owner=physics1")
    tab.get_by_role("textbox", name="Owner").fill("vision2")
    tab.get_by_role("textbox", name="Project").fill("train")
    tab.get_by_role("button", name="Show").click()
    tab.wait_for_url(re.compile("train"))  # The page before has that value too.
    expect(tab.get_by_role("textbox", name="Project")).to_have_value("train")
    assert {text.partition("-")[0] for text in tab.locator("a[href^='./batch']").all_inner_texts()} == {"train"}
    tab.go_back()
    expect(tab.get_by_role("textbox", name="Owner")).to_have_value("physics1")
    expect(tab.get_by_role("textbox", name="Project")).to_have_value("")


def test_the_period_is_in_the_address_and_stays(tab, site):
    tab.goto(f"{site.url}/failures")
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\d", query_of(tab)[key][0]) for key in ("since", "until"))
    tab.goto(f"{site.url}/failures?since=5d&until=2d")
    for name in ("Running", "Now", "Capacity"):
        tab.get_by_role("navigation").get_by_role("link", name=name).click()
        tab.wait_for_load_state()
        assert name != "Running" or tab.locator("tbody").count()
    tab.get_by_role("button", name="Replay").click()
    expect(tab.locator("h1")).to_have_text("What if")
    assert (query_of(tab)["since"], query_of(tab)["until"]) == (["5d"], ["2d"])


def test_an_owners_old_jobs_are_found(tab, small):
    tab.goto(f"{small.url}/owner?owner=carol")
    expect(card(tab, "Recent jobs")).to_contain_text("1234.0")
    tab.goto(f"{small.url}/owner?owner=carol&since=2026-05")
    tab.get_by_role("link", name=re.compile("Show .* to ")).click()
    expect(card(tab, "Recent jobs")).to_contain_text("1234.0")


@pytest.mark.parametrize(("text", "meant"), [("1243.0", "1234.0"), ("1234.7", "1234.0"), ("carlo", "carol")])
def test_a_slip_gets_a_reason_and_near_matches(small, text, meant):
    page = small.ask(f"search?q={text}").text
    assert re.findall(r'class="found">.*?<a [^>]*>([\w.]+)', page) == [meant]
    assert re.search("There is no record of job|Nothing has that", page)
    assert "./waiting" in page.partition("<main")[2]


def test_a_download_says_what_it_is_and_a_new_price_needs_no_restart(tab, small):
    for price in (2, 1):
        small.config.write_text(PRICES.format(price))
        tab.goto(f"{small.url}/months")
        tab.locator("tr", has_text="phys").first.get_by_role("link", name=f"{3 * price}.00").click()
        expect(tab.locator("h1")).to_have_text("Statement for phys, March 2026")
        with tab.expect_download() as download:
            tab.get_by_role("link", name="CSV").last.click()
        assert download.value.suggested_filename == "statement_usage_phys_2026-03.csv"
        rows = csv.DictReader(download.value.path().read_text().splitlines())
        assert pick(rows, "cost", "currency", "selection", "period_start") == [
            (f"{3 * price}.0", "EUR", "phys", "2026-03-01T00:00:00+0000")
        ]
    small.config.write_text("[[prices")
    assert re.search(r"(?s)earlier settings still hold.*3\.00 EUR", small.ask("usage?since=2026-03&until=2026-04").text)
    small.config.write_text(PRICES.format(1))


def test_a_second_click_on_replay_gets_the_answer_and_an_error_names_the_field(site):
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(site.ask, ["whatif?since=13d&add=1x8&target_wait=1m"] * 3))
    assert [answer.status for answer in answers] == [200] * 3
    assert ">Add machines x:" in site.ask("whatif?since=2d&add=x").text
    assert ">From: " in site.ask("usage?since=soon").text


def test_every_page_tells_the_age_of_its_data_and_answers_before_any_table(site):
    for page in PAGES:
        main = site.ask(page).text.partition("<main")[2]
        assert ("Data as of" in main, "no daemon is polling" in main, "No alert is firing" in main) == (
            True,
            True,
            False,
        )
        head, has_table, _ = main.partition("<table")
        assert 'class="verdict"' in head, page
        assert "<svg" in head or not has_table, page


def test_a_group_keeps_its_colour(site):
    def colours(page):
        return {
            name: colour
            for colour, name in re.findall(r'class="(colour\d+)" width[^>]*></svg> ([\w.]+)', site.ask(page).text)
        }

    usage, *others = map(colours, ("usage?by=group", "shares", "months", "usage?by=group&owner=vision1&since=9d"))
    assert len(set(usage.values())) == 4
    assert all(own and own.items() <= usage.items() for own in others)


def test_a_cause_leads_to_its_runs(tab, site, demo_config):
    tab.goto(f"{site.url}/failures?since=20d&group=genomics")
    tab.get_by_role("link", name="preempted").click()
    runs = report("runs", "--config", demo_config, "--since", "20d", "--group", "genomics")
    count = pick(runs, "cause").count("preempted")
    expect(tab.locator(".verdict")).to_contain_text(f"{count} of them had the cause preempted")
    assert tab.locator("tbody").count() == min(50, count)


def test_a_dags_earlier_run_and_its_jobs(tab, small):
    tab.goto(f"{small.url}/dag?name=50")
    tab.get_by_role("link", name="Every run of this DAG").click()
    tab.get_by_role("link", name="10", exact=True).click()
    tab.get_by_role("link", name="11.0").click()
    assert query_of(tab)["schedd"] == ["ap2"]


def test_print_clips_no_table(tab, site):
    tab.set_viewport_size({"width": 718, "height": 1000})  # A4, within margins of 10 mm.
    tab.emulate_media(media="print")
    for page in ("runs", "jobs", "running", "efficiency?by=batch", "failures", "usage", "months", "sizes", "capacity"):
        tab.goto(f"{site.url}/{page}")
        assert tab.evaluate(NOTHING_IS_CUT), page


@pytest.mark.parametrize("name", ["sizes", "savings"])
def test_a_large_pools_page_names_whom_it_leaves_out_and_its_download_has_all(name, tmp_path, monkeypatch):
    for unit, most in (("runs", 50), ("batches", 2)):
        monkeypatch.setitem(large_pools.MOST_ON_A_PAGE, unit, most)
        monkeypatch.setitem(large_pools.MOST_IN_A_WHOLE_POOL, unit, most)
    ads = [
        finished(HOUR, HOUR, gib, proc=proc, Owner=owner, RequestMemory=gib * 1024, ResidentSetSize=10**5)
        | {"JobBatchName": "big"}
        for owner, gib in (("least", 16), ("most", 64), ("middle", 32))
        for proc in range(20)
    ]
    succeed("import", save(tmp_path / "history", *ads), "--state-dir", tmp_path)
    with session(Settings(state_dir=tmp_path), Viewer(None, is_admin=True)) as own:
        page = block_of(own, name, {"since": "2026-01"})
        whole = list(own.report(QUESTIONS[name](since="2026-01"))[0].sections[0].rows)
    assert sorted(pick(whole, "owner")) == ["least", "middle", "most"]
    assert pick(page.report.sections[0].rows, "owner", "saved_memory_gib_hours") == pick(
        [row for row in whole if row["owner"] != "least"], "owner", "saved_memory_gib_hours"
    )
    assert any("all but the 2 of 3 owners" in line for line in page.view.warnings)
