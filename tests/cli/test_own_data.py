"""A user's table, images, text and model, from `compare` to `predict`."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import fedweave as fw
from support import fedweave, patients, shared_data

pytestmark = pytest.mark.usefixtures("elsewhere")

TABLE = "--data t.csv --label outcome --client site"
OWN = """
import fedweave as fw
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset

def network(shape, outputs, Width=4):
    return nn.Sequential(nn.Linear(shape[0], Width), nn.Tanh(), nn.Linear(Width, outputs))

def smoothed(output, target):
    return F.cross_entropy(output, target, label_smoothing=0.2)

misses = fw.Metric(lambda output, target: (output.argmax(1) != target).sum(), lower_is_better=True)

def sites():
    x = torch.randn(2, 50, 3)
    return {name: StackDataset(a=x[at], b=-x[at], label=(x[at, :, 0] > 0).long()) for at, name in enumerate("pq")}

class TwoInputs(nn.Linear):
    def __init__(self, classes):
        super().__init__(3, classes)

    def forward(self, a, b):
        return {"logits": super().forward(a - b)}
"""


@pytest.fixture(autouse=True)
def files(elsewhere):
    patients(400).write_csv("t.csv")
    Path("own.py").write_text(OWN)


def predicted(line):
    return pl.read_csv(io.StringIO(fedweave(f"predict {line}").stdout))


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_the_four_hospitals_get_an_answer():
    line = "--label disease --client site --methods fedavg,craft,fedomg,superquantile --seeds 3"
    output = fedweave(f"compare --data {shared_data('heart_disease_4sites.csv')} {line}").output
    [folder] = Path("runs").iterdir()
    table = pl.read_csv(folder / "comparison.csv")
    assert len(table) == 6 and table["mean"].min() > 0.75 and table["seeds"].to_list() == [3] * 6
    assert all(f"Choose {table['method'][0]}" in text for text in (output, (folder / "report.html").read_text()))


def test_a_comparisons_runs_are_plain_runs_and_its_best_model_predicts():
    own = (
        "--set method.local.lr=0.1 --set compare.settings.bold.preset=fedomg --set compare.settings.bold.rule.kappa=0.9"
    )
    fedweave(f"compare {TABLE} --methods FedAvg,bold --seeds 2 --rounds 9 --metric auc {own} --out c")
    same = "--method fedomg --set method.local.lr=0.1 --set method.rule.kappa=0.9 --set measure_conflict=true"
    fedweave(f"run {TABLE} --rounds 9 --seed 1 {same} --out r")
    assert Path("r/model.safetensors").read_bytes() == Path("c/trials/bold-seed1/model.safetensors").read_bytes()
    means = pl.read_csv("c/trials.csv").drop_nulls("folder").group_by("method").agg(pl.col("auc").mean()).sort("auc")
    assert summary("c")["best"] == means["method"][-1]
    assert predicted("c t.csv").equals(predicted(f"c/trials/{means['method'][-1]}-seed0 t.csv"))
    fedweave("resume c --seeds 3")
    assert pl.read_csv("c/comparison.csv")["seeds"].to_list() == [3] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "name the methods to compare"),
        ("--methods fedavg,crafty", "did you mean 'craft'"),
        ("--methods fedavg,FEDAVG", "names a method twice"),
        ("--methods fedavg --set method.server.lr=2", "set it as compare.settings.fedavg.server.lr"),
        ("--methods fedavg --set compare.settings.fedav.server.lr=2", "did you mean 'fedavg'"),
        ("--methods fedavg --model own.py:netwrk", "did you mean 'network'"),
        ("--methods fedavg --model own.py:smoothed", "missing 2 required"),
        ("--methods fedavg --set loss=msee", "did you mean 'mse'"),
    ],
)
def test_a_refused_comparison_leaves_nothing(options, message):
    assert message in fedweave(f"compare {TABLE} {options}", 2).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("method", ["fedavg", "ditto", "fedsr"])
def test_predictions_on_the_test_rows_have_the_runs_accuracy(method):
    fedweave(f"run {TABLE} --method {method} --rounds 15 --set data.test_clients=Basel --out r")
    new = patients(400).filter(site="Basel").with_columns(pl.col("smoker").str.to_uppercase())
    new.select(reversed(new.columns)).rename(str.title).write_csv("new.csv", separator=";", decimal_comma=True)
    found = predicted("r new.csv")
    assert found.columns == [
        "row",
        "Outcome",
        "Site",
        "prediction",
        "probability",
        "probability_ill",
        "probability_well",
    ]
    assert (found["prediction"] == new["outcome"]).mean() == pytest.approx(summary("r")["accuracy"])
    new.drop("outcome", "site").head(1).write_excel("one.xlsx")
    assert fw.predict("r", "one.xlsx")["probability"][0] == pytest.approx(found["probability"][0], abs=1e-5)


def test_a_client_gets_its_personal_model():
    flipped = pl.when(site="Basel").then(pl.col("outcome").replace({"ill": "well", "well": "ill"})).otherwise("outcome")
    patients(400).with_columns(outcome=flipped).write_csv("t.csv")
    fedweave(f"run {TABLE} --method ditto --rounds 30 --out r")
    right = predicted("r t.csv").group_by("site", "model").agg(right=(pl.col("prediction") == pl.col("outcome")).mean())
    assert right["right"].min() > 0.85 and set(right["model"]) == {"personal"}


def test_folders_name_the_clients_of_new_rows_too_and_each_file_has_its_own_decimal_mark():
    for site in ("oslo", "bern"):
        Path("sites", site).mkdir(parents=True)
        Path("sites", site, "data.csv").write_text(
            "dose;b;y\n" + "".join(f"{at % 9 + 1},096;1;{at % 9},5\n" for at in range(60))
        )
    fedweave("run --data sites --method ditto --rounds 30 --set data.decimal=, --out r")
    assert set(predicted("r sites")["file", "model"].rows()) == {
        (f"{site}/data.csv", "personal") for site in ("oslo", "bern")
    }
    Path("oslo.csv").write_text("dose,b,y\n6.096,1,\n6.096,,\nSource: made up\n")
    assert predicted("r oslo.csv")["prediction", "model"].rows() == [(pytest.approx(5.5, abs=0.3), "personal")] * 2


def test_faults_in_a_new_file_are_named_and_names_stay_text():
    table = patients(400).with_columns(pl.col("outcome").replace("ill", "=1+1"), pl.col("site").replace("Basel", "@x"))
    table.write_csv("t.csv")
    fedweave(f"run {TABLE} --rounds 3 --out r")
    fedweave("predict r t.csv --out p.csv")
    assert set(pl.read_csv("p.csv")["prediction"]) == {"'=1+1", "well"}
    assert "'@x" in pl.read_csv("r/clients.csv")["client"] and "'=1+1" in pl.read_csv("r/labels.csv")["class"]
    assert "never overwritten" in fedweave("predict r t.csv --out t.csv", 2).stderr
    table.rename({"age": "agee"}).write_csv("new.csv")
    assert "new.csv: unknown column 'age'" in fedweave("predict r new.csv", 2).stderr
    table.with_columns(table["smoker"].scatter(2, "pipe")).write_csv("new.csv")
    assert "'pipe' in row 4" in fedweave("predict r new.csv").stderr


def test_regression_predicts_in_the_labels_units():
    table = patients(400).with_columns(cost=1000.5 + 20 * pl.col("age"))
    table.write_csv("t.csv")
    assert "RMSE" in fedweave("run --data t.csv --label cost --client site --method fedavg --rounds 30 --out r").output
    assert (predicted("r t.csv")["prediction"] - table["cost"]).abs().mean() < 40


def test_an_own_model_loss_and_metric_from_a_file_elsewhere(monkeypatch):
    Path("e.toml").write_text(
        'rounds = 4\nloss = "own.py:smoothed"\nmetrics = ["auc", "own.py:misses"]\nearly_stopping = true\n'
        '[data]\npath = "t.csv"\nlabel = "outcome"\nclient = "site"\n'
        '[model]\nkind = "own.py:network"\nfreeze = ["0"]\noptions.Width = 7\n'
    )
    Path("away").mkdir()
    monkeypatch.chdir("away")
    assert "79 parameters, of which 16 train" in fedweave("run ../e.toml --out r").output
    clients = pl.read_csv("r/clients.csv")
    assert clients["misses"].to_list() == pytest.approx(((1 - clients["accuracy"]) * clients["test_rows"]).to_list())
    assert summary("r")["better"]["misses"] == "lower"
    fedweave("resume r --rounds 5")
    assert len(predicted("r ../t.csv")) == 400


def test_own_datasets_with_dictionary_batches():
    fedweave("compare --data own.py:sites --model own.py:TwoInputs --methods fedavg --seeds 1 --rounds 9 --out c")
    assert pl.read_csv("c/trials.csv")["accuracy"].min() > 0.8
    assert len(predicted("c own.py:sites")) == 100


def test_images():
    digits = load_digits()
    for at in range(300):
        (folder := Path("images", "ab"[at % 2], f"digit {digits.target[at]}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[at] * 15).astype(np.uint8)).resize((16, 16)).save(folder / f"{at}.png")
    assert "lenet" in fedweave("run --data images --rounds 40 --set tensorboard=true --out r").output
    found = predicted("r images")
    assert found.select(pl.col("file").str.contains(pl.col("prediction")).mean()).item() > 0.9
    Image.open("images/b/digit 3/3.png").convert("RGB").resize((50, 50)).save("large.jpg")
    assert predicted("r large.jpg")["prediction"].to_list() == ["digit 3"] and any(Path("r/tensorboard").iterdir())
    np.savez("floats.npz", x=np.random.default_rng(0).random((3, 16, 16)))
    assert "multiply them by 255" in fedweave("predict r floats.npz", 2).stderr


def test_text():
    Path("play.txt").write_text("".join(f"{name}:\n{'the quick brown fox ' * 40}\n\n" for name in "AB"))
    fedweave("run --data play.txt --set data.context=12 --rounds 25 --method fedavg --out r")
    Path("prompts.txt").write_text("the quic\n\na very long start, and the quick brown f\n")
    assert predicted("r prompts.txt")["prediction"].to_list() == ["k", "o"]
    reviews = pl.DataFrame(
        {"review": ["so good", "good, I think", "bad", "really bad stuff"] * 20, "label": list("ppnn") * 20}
    )
    reviews.write_csv("reviews.csv")
    fedweave("run --data reviews.csv --set data.text=review --set partition=iid --rounds 20 --out s")
    assert predicted("s reviews.csv")["prediction"].equals(reviews["label"])
