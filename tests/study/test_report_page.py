"""The page in headless Chromium. Needs the playwright package, and `chromium` on PATH."""

import shutil

import pytest

from grpo_jax.study.report import write_report
from tests.study.synthetic import NORM, two_groups, write_sweep

pytestmark = pytest.mark.peer

HOSTILE = '</script></pre><img src="x" onerror="document.title=1"><script>document.title=1</script>'
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Once the tests have run, checks that nothing else was requested and nothing went wrong."""
    from playwright.sync_api import sync_playwright

    options = {"record": two_groups(HOSTILE, HOSTILE), "rollouts": 100}
    variants = [
        ({NORM: "std"}, [0.1, 0.2, 0.3], options),
        ({NORM: HOSTILE}, [0.4, 0.51, 0.62], options),
    ]
    address = write_report(write_sweep(tmp_path_factory.mktemp("sweep"), variants)).page.as_uri()
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium to run this test"
    requests, errors = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", errors.append)  # a breach of the security policy shows here
        page.goto(address)
        yield page
        browser.close()
    assert (requests, errors) == ([address], [])


def test_the_verdicts_come_first(page):
    assert page.locator("table").first.locator(".verdict").all_inner_texts() == [
        "baseline",
        "better",
    ]


def test_curves_switch_axis_bands_and_variants(page):
    chart = page.locator("#curves figure").first
    assert (chart.locator("polyline").count(), chart.locator(".band").count()) == (2, 2)
    for axis, ending in [("rollouts", ["400", "training rollouts"]), ("time", ["8", "seconds"])]:
        page.select_option("#axis", axis)
        assert chart.locator("text").all_text_contents()[-2:] == ending
    chart.locator("circle").last.hover()
    assert "0.51 ± 0.06351" in page.inner_text("#tooltip")  # 0.11 / √3
    page.uncheck("#bands")
    page.locator("#legend button").first.click()
    assert (chart.locator("polyline").count(), chart.locator(".band").count()) == (1, 0)
    assert "NaN" not in page.inner_html("main")


def test_model_output_stays_text_in_the_browser_of_groups(page):
    page.select_option("#sample", "v1-s0, step 4")
    shown = page.locator(".step:visible")
    assert shown.locator("td pre").first.inner_text() == HOSTILE
    assert page.locator("#legend button").last.inner_text().startswith("normalization=</script>")
    assert (page.locator("img").count(), page.title().endswith("GRPO report")) == (0, True)


def test_the_page_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
