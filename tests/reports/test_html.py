"""The files of `--html`, in Chromium."""

import pytest

from dev.made_up import finished, save
from dev.record import RECORDINGS
from tests.helpers import HOSTILE_TEXTS, succeed

SOURCES = [word for name in ("history", "epochs", "slots") for word in ("--from", RECORDINGS / f"25/{name}.gz")]


@pytest.mark.parametrize(
    ("command", "label"),
    [
        (["report", "dag"], "filter_bank_0001"),
        (["report", "usage"], "alice"),
        (["report", "efficiency"], "idle_cores"),
        (["report", "capacity"], "really used"),
        (["job", "4.0", "--schedd", "ap1@pool.test"], "waiting"),
    ],
)
def test_each_page_draws_its_charts_and_needs_no_network(tab, tmp_path, command, label):
    page, requests = tmp_path / "page.html", []
    succeed(*command, *SOURCES, "--html", page)
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(page.as_uri())
    charts = tab.locator("figure.chart").all()
    for chart in charts:
        assert any(box.bounding_box()["width"] > 0 for box in chart.locator("rect:has(title)").all()[:20])
    assert label in "".join(chart.text_content() for chart in charts)
    assert requests == [page.as_uri()]


def test_tables_sort_by_value_and_hostile_names_stay_text(tab, tmp_path):
    hours = [3 ** (n * 7 % 9) for n in range(9)]
    ads = [finished(3600 * hours[n], 0, n + 1, Owner=text) for n, text in enumerate(HOSTILE_TEXTS[:9])]
    page = tmp_path / "page.html"
    succeed("report", "usage", "--from", save(tmp_path / "ads.json", *ads), "--html", page)
    tab.goto(page.as_uri())
    assert tab.get_by_role("cell", name="<script>alert(1)</script>").count() == 1
    heading = tab.get_by_role("columnheader", name="Core-h").first
    cells = tab.locator(f"tbody td:nth-child({heading.evaluate('cell => cell.cellIndex') + 1})")
    for is_descending in (True, False):
        heading.click()
        assert [float(text.replace(",", "")) for text in cells.all_inner_texts()] == sorted(
            hours, reverse=is_descending
        )
