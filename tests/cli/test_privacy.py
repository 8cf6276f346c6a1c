"""Privacy and clusters from the command line."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors.torch import load_file

import fedweave as fw
from fedweave.runs.reading import read_experiment
from support import fedweave, patients

pytestmark = pytest.mark.usefixtures("elsewhere")
DP = "--set method.privacy.epsilon=8 --set method.privacy.clip=0.01 --set method.privacy.delta=1e-5"
TABLE = "--data patients.csv --label outcome --client site"
CLUSTERS = """
rounds = 6
data.public = "0.1"
model = { kind = "mlp", hidden = [16] }
method.local.lr = 0.1
[network]
exchange_every = 2
graph = [["North", "far-east"], ["far-east", "south"]]
outages = [{ cluster = "South", after = 2, rounds = 1 }]
[clusters.North]
clients = [0, 1, 2, 3]
method.privacy = { epsilon = 8, clip = 0.01, delta = 1e-5, reproducible = true }
[clusters.far-east]
method = "craft"
mass = 2
[clusters.south]
model = "lenet"
"""


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_the_files_beside_a_private_model_are_the_same_whatever_the_clients_hold():
    other = patients(seed=1).with_columns(site=patients()["site"], age=pl.col("age") * 3, smoker=pl.lit("secret"))
    files = []
    for at, table in enumerate((patients(), other.drop_nulls())):
        table.write_csv("patients.csv")
        shown = fedweave(f"run {TABLE} --method fedavg --rounds 2 {DP} --out run{at}").output
        files.append([Path(f"run{at}", name).read_text() for name in ("data.json", "experiment.toml", "labels.csv")])
        files[-1].append({name: each.shape for name, each in load_file(f"run{at}/model.safetensors").items()})
    assert files[0] == files[1] and "training rows" not in shown and "train loss" not in shown
    assert 7.9 < summary("run1")["epsilon"] <= 8 and "lie outside that" in summary("run1")["privacy"]
    assert "run&#39;s own evaluation" in Path("run1/report.html").read_text()
    assert fw.predict("run1", "patients.csv")["prediction"].count() == len(other.drop_nulls())
    patients().write_csv("patients.csv")
    assert "the data has changed" in fedweave("resume run1", 2).output


def test_public_rows_alone_set_the_preprocessing():
    patients().write_csv("patients.csv")
    (public := patients(30, seed=5).drop("site", "outcome")).write_csv("public.csv", separator=";")
    fedweave(f"run {TABLE} --method fedavg --rounds 1 {DP} --set data.public=public.csv --out run")
    columns = {each["name"]: each for each in json.loads(Path("run/data.json").read_text())["preprocessing"]["columns"]}
    assert columns["age"]["mean"] == pytest.approx(public["age"].mean())
    assert columns["smoker"]["categories"] == ["daily", "former", "never"]


def test_a_public_share_belongs_to_no_client():
    x = np.arange(200.0)[:, None]
    data = fw.split_clients(x, np.arange(200) % 2, client=np.arange(200) // 50, public=0.25, standardise=False)
    parts = [data.public, *(x for x, _ in (*data.train.values(), *data.test.values()))]
    assert 30 < len(data.public) < 70 and sorted(value for part in parts for value in part.flatten().tolist()) == [
        *range(200)
    ]


def test_private_text_and_amounts_need_nothing_of_the_rows():
    Path("play.txt").write_text("".join(f"{who}:\n{'zwei € drei ' * 30}\n\n" for who in "ABCDABCD"))
    fedweave(f"run --data play.txt --method fedavg --rounds 1 {DP} --out text")
    assert "€" not in Path("text/data.json").read_text()
    patients().write_csv("patients.csv")
    line = f"run --data patients.csv --label weight --client site --method fedavg --rounds 1 {DP} --out amounts"
    assert "data.label_range" in fedweave(line, 2).output
    fedweave(f"{line} --set data.label_range=[800,1600] --set method.local.lr=0.01")
    assert json.loads(Path("amounts/data.json").read_text())["scale"] == {"mean": [1200], "deviation": [200]}


def test_record_level_privacy_shows_each_sites_epsilon():
    patients(300).write_csv("patients.csv")
    own = "--set method.local=dp-sgd --set method.local.epsilon=3 --set method.local.delta=1e-5"
    assert "for each record" in fedweave(f"run {TABLE} --rounds 2 {own} --out run").output
    assert pl.read_csv("run/clients.csv")["epsilon"].is_between(2.9, 3).all()
    assert "already ended" in fedweave("resume run").output
    assert "rounds that its noise is for" in fedweave("resume run --rounds 3", 2).output


def test_the_default_method_is_refused_with_the_way_out_and_leaves_no_folder():
    assert "use the rule mean" in fedweave(f"run {DP} --out run", 2).output
    assert not Path("run").exists()


def test_private_and_plain_methods_can_be_compared():
    own = DP.replace("method.", "compare.settings.fedavg.")
    shown = fedweave(f"compare --methods fedavg,craft --seeds 1 --rounds 2 {own} --out study").output
    assert "the choice among runs" in " ".join(shown.split())
    assert pl.read_csv("study/trials.csv")["epsilon"].is_not_null().to_list() == [True, False, False, False]
    assert json.loads(Path("study/trials/fedavg-seed0/data.json").read_text())["preprocessing"]["mean"] == [0]


@pytest.mark.filterwarnings("ignore::fedweave.core.errors.ClientWarning")
def test_a_killed_run_releases_no_more_rounds_than_its_budget_in_all():
    line = f"run --method fedavg --rounds 400 {DP} --set checkpoint_every=50 --set model.hidden=[] --out run"
    process, ledger = (
        subprocess.Popen([sys.executable, "-m", "fedweave", *line.split()]),
        Path("run/privacy-ledger.jsonl"),
    )
    while process.poll() is None and not (ledger.exists() and ledger.read_text().count("\n") > 70):
        time.sleep(0.005)
    process.kill()
    process.wait()
    fedweave("resume run")
    assert ledger.read_text().count("\n") - 1 == 400 >= summary("run")["round"] > 340
    assert 7.9 < summary("run")["epsilon"] <= 8


def test_clusters_run_resume_report_and_predict():
    Path("clusters.toml").write_text(CLUSTERS)
    shown = fedweave("run clusters.toml --out run").output
    assert (
        "north: 4 clients; mlp, 1,210 parameters; fedbuff" in shown
        and "gossips with north; distils with south" in shown
    )
    table = pl.read_csv("run/clusters.csv")
    assert table["cluster", "family", "round"].rows() == [
        ("north", "north", 6),
        ("far_east", "north", 6),
        ("south", "south", 5),
    ]
    assert summary("run")["accuracy"] == pytest.approx(table["accuracy"].mean()) and "NOT PRIVATE" in shown
    files = [*Path("run").glob("clusters/*/model.safetensors"), Path("run/experiment.toml"), Path("run/report.html")]
    before = [file.read_bytes() for file in files]
    fedweave("resume run")
    fedweave("report run")
    assert [file.read_bytes() for file in files] == before and len(files) == 5
    assert len(fw.predict("run/clusters/south", "digits")) == 1797
    assert "only with the others" in fedweave("resume run/clusters/north", 2).output
    assert "name one of the run folders in it" in fedweave("predict run digits", 2).output


def test_a_number_of_clusters_can_share_a_rule_and_be_extended():
    fedweave("run --set clusters=3 --set network.rule=craft --set method.privacy.secure=true --rounds 5 --out run")
    fedweave("resume run --rounds 10")
    assert len({file.read_bytes() for file in Path("run").glob("clusters/*/model.safetensors")}) == 1
    assert summary("run")["round"] == 10


def test_private_clients_are_not_placed_by_their_labels_and_a_heads_epsilon_is_for_its_own():
    patients().write_csv("patients.csv")
    line = f"run {TABLE} --set clusters=2 --rounds 1 {DP}"
    assert "places clients by their labels" in fedweave(f"{line} --set network.split=classes", 2).output
    assert "each client of this cluster, and of no other" in fedweave(line).output


def test_a_cluster_takes_the_domain_of_its_name():
    table = patients(200).with_columns(ward=pl.col("site") + (pl.int_range(200) % 2).cast(pl.String))
    table.write_csv("patients.csv")
    names = "--set clusters.basel.mass=1 --set clusters.rest.mass=2"
    shown = fedweave(
        f"run --data patients.csv --label outcome --client ward --set data.domain=site {names} --rounds 1"
    ).output
    assert "basel: clients Basel0, Basel1;" in shown and "rest: 4 clients" in shown
    assert "basel: client Basel;" in fedweave(f"run {TABLE} --set data.ignore=ward {names} --rounds 1").output


def test_options_change_only_what_they_name_in_a_file_of_clusters_and_reach_a_saved_one():
    Path("clusters.toml").write_text(CLUSTERS)
    own = read_experiment(Path("clusters.toml"), {"clusters.far_east.method.local.lr": 0.3}).clusters["far_east"]
    assert own.method == {"preset": "craft", "local": {"lr": 0.3}}
    assert list(read_experiment(None, {}, ["clusters=3", "clusters.1.mass=2"]).clusters) == ["1", "2", "3"]
    fedweave("run --set clusters=2 --set clusters.2.method.privacy=false --rounds 1 --out plain")
    fedweave(f"run plain/experiment.toml --method fedavg {DP} --out private")
    assert summary("private/clusters/1")["method"] == "fedavg"
    assert pl.read_csv("private/clusters.csv")["epsilon"].is_null().to_list() == [False, True]


def test_a_preset_does_not_replace_dp_sgd_unasked():
    Path("own.toml").write_text('method.local = { kind = "dp-sgd", epsilon = 1, delta = 1e-5 }')
    for line in (
        "run own.toml --method ditto",
        "run own.toml --set clusters.a.method=fedsam",
        "compare own.toml --methods fedsam",
    ):
        assert "would replace dp-sgd and its privacy" in fedweave(line, 2).output
    assert not read_experiment(Path("own.toml"), {"method": "ditto", "method.local": "ditto"}).method.is_differential


def test_a_cluster_that_fails_at_once_is_named_and_the_others_are_saved():
    shown = fedweave("run --set clusters=2 --set clusters.2.method.local.lr=1e12 --out run", 1).output
    assert "cluster 2: round 1: every client failed" in shown and Path("run/report.html").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set network.lockstep=true", "a network links clusters"),
        ("--set clusters=0", "there must be 1 to"),
        ("--set clusters=100", "gets none of the 29 clients"),
        ("--set clusters.a.clients=[0]", "28 clients are in no cluster"),
        ("--set clusters.a.clients=[0] --set clusters.b.clients=[0]", "may be in one"),
        ("--set clusters.a/b.mass=1", "also its folder's"),
        ("--set clusters.a.method.locl=1", "cluster a: unknown setting 'method.locl'"),
        ("--set clusters.a.modle=cnn", "did you mean 'clusters.a.model'"),
        ("--set clusters.a.model=lenet --set clusters.b.model=mlp", "data.public"),
    ],
)
def test_clusters_that_cannot_work_are_refused(options, message):
    assert message in fedweave(f"run {options} --out run", 2).output
    assert not Path("run").exists()
