"""The report, in a real browser."""

import shutil
from pathlib import Path

import polars as pl
import pytest
import torch
from playwright.sync_api import sync_playwright

import fedweave as fw
from support import clients, fedweave, mlp, patients

pytestmark = pytest.mark.usefixtures("elsewhere")

HOSTILE = ["</script><img src=x onerror=alert(1)>", "<b>bold</b> &amp;", '<a href="x">y</a>', "=SUM(A1) %{x} $x$"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def opened(browser):
    """Opens a file, and fails the test if the page has an error, runs a dialog or asks for anything else."""
    page, trouble = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request.url))

    def show(file, ready="body[data-drawn]"):
        page.goto(Path(file).absolute().as_uri())
        page.wait_for_selector(ready)
        return page

    yield show
    page.close()
    assert not trouble


def drawn(page, section):
    return page.eval_on_selector_all(f".chart[aria-label='{section}']", "places => places.map(place => place.data)")


def test_clusters_show_their_exchanges_and_each_ones_privacy(opened):
    privacy = "--set clusters.1.method.privacy={epsilon=8,clip=0.01,delta=1e-5}"
    fedweave(f"run --set clusters=3 {privacy} --rounds 10 --out c")
    page, history = opened("c/report.html"), pl.read_csv("c/clusters/1/history.csv")
    [[spent]], [heard, _] = drawn(page, "Privacy spent"), drawn(page, "Between heads")
    assert spent["y"] == pytest.approx(history["epsilon"].to_list(), rel=1e-5) and len(heard) == 3
    assert "lie outside it" in page.inner_text(".answer") and "29 clients" in page.inner_text(".facts")


def test_a_comparison_shows_its_figures(opened):
    patients(200).with_columns(land=pl.col("site").str.len_chars()).write_csv("t.csv")
    data = "--data t.csv --label outcome --client site --set data.domain=land"
    fedweave(f"compare {data} --methods fedavg,fedbuff --seeds 2 --rounds 6 --tune 2 --out c")
    page, table, history = opened("c/report.html"), pl.read_csv("c/comparison.csv"), pl.read_csv("c/history.csv")
    assert page.inner_text(".answer strong").startswith(f"Choose {table['method'][0]}")
    assert f"{table['mean'][1]:.3f} ± {table['margin'][1]:.3f}" in page.inner_text(".answer table")
    assert page.locator("h2").all_inner_texts() == [
        *("Standings", "Progress", "Clients", "Classes", "Domains", "Label mix"),
        *("Update conflict", "Staleness", "Privacy spent", "Cost", "Settings"),
    ]
    means = history.filter(method="fedbuff").drop("method").group_by("round").mean().sort("round")
    for chart, x in zip(drawn(page, "Progress"), ("round", "trips", "virtual_time"), strict=False):
        assert (chart[1]["name"], chart[1]["x"]) == ("fedbuff", pytest.approx(means[x].to_list(), rel=1e-5))
        assert chart[1]["y"] == pytest.approx(means["accuracy"].to_list(), rel=1e-5)
    assert drawn(page, "Staleness")[0][1]["y"] == pytest.approx(means["staleness"].to_list(), rel=1e-5)
    assert page.locator(".chart .main-svg").count() >= page.locator(".chart").count() == 12
    assert 'label = "outcome"' in page.inner_text("section details[open]")
    page.select_option("#measure", "AUC")
    page.wait_for_selector("body[data-drawn=AUC]")
    assert drawn(page, "Progress")[0][1]["y"] == pytest.approx(means["auc"].to_list(), rel=1e-5)


def test_names_stay_text(opened):
    named = dict(zip(HOSTILE, clients([20] * 4), strict=True))
    options = {
        "classes": HOSTILE[1:],
        "domains": dict(zip(HOSTILE, HOSTILE, strict=True)),
        "metrics": {HOSTILE[0]: lambda *_: 1},
    }
    found = fw.compare(mlp(), named, named, methods=dict.fromkeys(HOSTILE[:2], "fedavg"), seeds=2, rounds=2, **options)
    found.report().save("r.html")
    page = opened("r.html")
    assert set(HOSTILE) <= set(page.locator("tbody th").all_inner_texts())
    for section in ("Clients", "Classes", "Domains", "Label mix"):
        assert set(HOSTILE[1:]) <= set(page.locator(f".chart[aria-label='{section}'] text").all_text_contents())
    assert page.locator("img, b, a[href=x], svg a, tspan[style*=bold]").count() == 0
    Path("notebook.html").write_text(f"<meta charset=utf-8>{found._repr_html_()}{found.report()._repr_html_()}")
    page = opened("notebook.html", "iframe")
    page.frame_locator("iframe").locator("body[data-drawn]").wait_for()
    assert HOSTILE[0] in page.inner_text(".answer") and page.locator("img, b").count() == 0


def test_ten_thousand_clients_stay_readable(opened):
    x = torch.randn(80_000, 6)
    data = fw.split_clients(x, (x[:, 0].sigmoid() * 40).long(), partition=fw.Shards(clients=10_000))
    result = fw.simulate(fw.model_for(data), data, method="fedavg", rounds=2)
    result.report().save("r.html")
    page = opened("r.html")
    [[curve]] = drawn(page, "Clients")
    assert curve["y"] == sorted(curve["y"]) and (curve["y"][0], curve["y"][-1]) == (0, result.clients["accuracy"].max())
    assert Path("r.html").stat().st_size < 6e6 and page.evaluate("document.body.scrollHeight") < 5000
    assert "150 of the 10,000 clients" in page.inner_text("body") and page.locator("tbody tr").count() < 20
    page.set_viewport_size({"width": 400, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 400")


def test_runs_are_grouped_by_their_settings_and_judged_only_on_the_same_data(opened):
    for name, options in {
        "a0": "",
        "a1": "--seed 1",
        "b0": "--set method.local.lr=0.001",
        "c": "--set partition=iid",
    }.items():
        fedweave(f"run --method fedavg --rounds 3 {options} --out {name}")
    assert "Choose fedavg:" in fedweave("report a0 a1 b0 a0").output
    page = opened("report.html")
    assert page.locator(".answer tbody th").all_inner_texts() == ["fedavg", "fedavg (b0)"]
    assert "at least two seeds" in page.inner_text(".answer")
    output = fedweave("report a0 c --out other.html").output
    assert "differ in their data" in output and "Choose" not in output
    for seed, method in enumerate(("fedavg", "craft")):
        patients(seed=seed).write_csv("t.csv")
        fedweave(f"run --data t.csv --label outcome --method {method} --rounds 1 --out {method}")
    assert "differ in their data" in fedweave("report fedavg craft").output


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--set partition=rotated --leave-out 0 --leave-out 30", "The mean accuracy on unseen domains is"),
        ("--set data.test_share=0", "nothing to judge by"),
    ],
)
def test_other_kinds_of_run(opened, options, says):
    fedweave(f"run --rounds 2 {options} --out r")
    assert says in opened("r/report.html").inner_text(".answer")
