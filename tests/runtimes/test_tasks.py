"""Metrics, regression, tokens, dictionary batches, callbacks and early stopping."""

import math
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset

import fedweave as fw
from support import Forward, assert_close, clients, flat, full_batch, mlp, plain_fedavg

TRAIN = clients([30, 25, 40])


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
@pytest.mark.parametrize("classes", [2, 3])
def test_auc_and_balanced_accuracy_are_scikit_learns(classes, engine):
    test = [(x.round(), y) for x, y in clients([200, 9, 40], (2,), classes, seed=1)]  # with many ties
    test.append((test[0][0][:5], torch.zeros(5, dtype=torch.long)))
    options = {"rounds": 2, "engine": engine, "metrics": ["AUC", "balanced accuracy"]}
    result = fw.simulate(nn.Linear(2, classes), clients([30], (2,), classes), test, **options)

    def expected(x, y):
        chances = result.model.double()(x.double()).softmax(1).detach().numpy().round(7)
        areas = [sk.roc_auc_score(y == label, chances[:, label]) for label in y.unique().tolist() if (y != label).any()]
        return np.mean(areas) if areas else math.nan, sk.balanced_accuracy_score(y, chances.argmax(1))

    areas, balanced = np.array([expected(*pair) for pair in test]).T
    np.testing.assert_allclose(result.clients["auc", "balanced_accuracy"].to_numpy().T, [areas, balanced])
    found = [result.figures[name] for name in ("auc", "auc_worst10", "auc_pooled", "balanced_accuracy_pooled")]
    pooled = expected(*map(torch.cat, zip(*test, strict=True)))
    assert found == pytest.approx([np.nanmean(areas), np.nanmin(areas), *pooled])


def test_regression_is_scored_in_the_targets_own_units(engine):
    x = np.random.default_rng(0).normal(size=(300, 4))
    data = fw.split_clients(x, 5000 + 300 * x[:, 0] + 10 * x[:, 1] ** 2, client=np.arange(300) % 3)
    result = fw.simulate(fw.model_for(data), data, method="fedavg", rounds=40, engine=engine)
    inputs, targets = data.test[1]
    truth, guess = data.scale.undo(targets).numpy(), data.scale.undo(result.model(inputs).detach()).numpy()
    expected = [score(truth, guess) for score in (sk.root_mean_squared_error, sk.mean_absolute_error, sk.r2_score)]
    assert result.clients["rmse", "mae", "r2"].row(1) == pytest.approx(expected, rel=1e-4)
    assert 4000 < truth.mean() < 6000 and result.figures["r2"] > 0.95 and result.figures["accuracy"] is None
    assert fw.evaluate(result.model, data)["mae"] == pytest.approx(result.figures["mae"], rel=1e-4)
    assert result.figures["rmse_worst10"] == result.clients["rmse"].max()


def test_a_column_of_outputs_is_not_broadcast_against_its_targets(engine):
    model, train = nn.Linear(6, 1), [(x, x[:, 0]) for x, _ in TRAIN]
    result = fw.simulate(model, train, method=full_batch(), rounds=1, loss="mse", engine=engine)
    assert_close(flat(result.model), plain_fedavg(model, train, loss=lambda output, y: F.mse_loss(output[:, 0], y)))


def test_own_metrics_see_all_of_a_clients_rows(engine):
    def rows(output, target):
        return len(output) if len(target) > 3 else math.nan

    own = {"rows": rows, "cost": fw.Metric(lambda output, target: target.sum(), lower_is_better=True)}
    test = clients([300, 3, 20], seed=1)
    result = fw.simulate(mlp(), TRAIN, test, rounds=1, metrics=own, engine=engine)
    assert result.clients["rows"].to_list() == [300, None, 20]
    found = [result.figures[name] for name in ("rows", "rows_worst10", "rows_pooled", "cost_worst10")]
    assert found == [160, 20, 323, test[0][1].sum()]


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        ("auk", ValueError, "did you mean 'auc'"),
        ("rmse", ValueError, "rmse does not fit this task"),
        ({"seconds": len}, ValueError, "already has a column 'seconds'"),
        ([lambda *_: 0, lambda *_: 1], ValueError, "need different names"),
        ({"odd": lambda *_: 1 / 0}, fw.TrainingError, "round 1: the metric odd fails: ZeroDivisionError"),
    ],
)
def test_a_wrong_metric_is_named(metrics, error, message):
    with pytest.raises(error, match=message):
        fw.simulate(mlp(), TRAIN, TRAIN, metrics=metrics)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, left, right):
        return SimpleNamespace(logits=self.inner(torch.cat([left, right], 1)))


class Whole(Named):
    def forward(self, batch):
        return {"logits": super().forward(**batch).logits}


FORMS = {
    "dictionary": lambda x, y: x | {"labels": y},
    "pair": lambda x, y: (x, y),
    "dataset": lambda x, y: StackDataset(**x, label=y),
    "dataset of pairs": lambda x, y: StackDataset(StackDataset(**x), y),
    "list of items": lambda x, y: [{key: x[key][at].tolist() for key in x} | {"y": int(y[at])} for at in range(len(y))],
}


@pytest.mark.parametrize("kind", [Named, Whole])
@pytest.mark.parametrize("form", FORMS)
def test_dictionary_batches_train_as_plain_ones(form, kind):
    model, named = kind(), [FORMS[form]({"left": x[:, :2], "right": x[:, 2:]}, y) for x, y in TRAIN]
    options = {"method": "fedga", "rounds": 2, "engine": "general", "metrics": "auc", "workers": 1}
    found, expected = fw.simulate(model, named, named, **options), fw.simulate(model.inner, TRAIN, TRAIN, **options)
    assert torch.equal(flat(found.model), flat(expected.model))
    assert_close(
        found.clients["accuracy", "auc", "test_loss"].to_numpy(),
        expected.clients["accuracy", "auc", "test_loss"].to_numpy(),
    )


@pytest.mark.parametrize(("options", "part"), [({"method": "fedsr"}, "fedsr"), ({"method": "inversion"}, "inversion")])
def test_parts_that_need_one_tensor_refuse_dictionaries(options, part):
    with pytest.raises(ValueError, match=f"{part} needs a batch's inputs as one tensor"):
        fw.simulate(Named(), [({"left": x[:, :2], "right": x[:, 2:]}, y) for x, y in TRAIN], **options)


@pytest.mark.parametrize("shifted", [True, False])
def test_next_token_prediction_counts_tokens_and_never_learns_to_copy(shifted):
    tokens = torch.randint(0, 7, (200, 5))
    following = F.pad(tokens[:, 1:], (0, 1), value=-100)
    labels = tokens.clone()
    following[150:, 1:], labels[150:, 2:] = -100, -100
    model = Forward(lambda own, x: own.table(x), table=nn.Embedding(7, 7))
    data = [(tokens, following if shifted else labels)]
    result = fw.simulate(model, data, data, method=full_batch(), rounds=1)

    def loss(output, y):
        return F.cross_entropy(output.transpose(1, 2), y)

    assert_close(flat(result.model), plain_fedavg(model, [(tokens, following)], loss=loss))
    output = result.model(tokens)
    assert result.figures["test_loss"] == pytest.approx(loss(output, following).item())
    assert result.figures["accuracy"] == pytest.approx((output.argmax(2) == following).sum() / (following >= 0).sum())


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(label_smoothing=1e-9)])
@pytest.mark.parametrize("answers", [slice(None), slice(5, 6)])
def test_a_causal_model_with_adapters_has_hugging_faces_own_loss(answers, loss):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    tokens, labels = torch.randint(0, 2, (9, 6), dtype=torch.int32), torch.full((9, 6), -100)
    labels[:, answers] = tokens[:, answers]
    data = [{"attention_mask": torch.ones_like(tokens), "input_ids": tokens, "labels": labels}]
    result = fw.simulate(model, data, data, method="fedavg", rounds=1, loss=loss)
    assert result.figures["test_loss"] == pytest.approx(result.model.eval()(**data[0]).loss.item(), rel=1e-5)
    assert result.figures["bytes_sent"] == 2 * 4 * 2 * (8 + 24)


def test_an_own_loss_gets_the_whole_output_and_accuracy_is_still_measured():
    data = [FORMS["pair"]({"left": x[:, :2], "right": x[:, 2:]}, y) for x, y in TRAIN]
    model = Named()
    own = fw.evaluate(model, data, loss=lambda output, y: F.cross_entropy(output.logits, y))
    assert own == fw.evaluate(model, data) and own["accuracy"] > 0


def test_early_stopping_on_a_metric_that_nobody_has_is_named():
    with pytest.raises(fw.TrainingError, match="watches AUC, which no validation client has"):
        fw.simulate(mlp(), [(x, y * 0) for x, y in TRAIN], metrics="auc", early_stopping=fw.EarlyStopping(metric="auc"))


@pytest.mark.parametrize("name", ["textcnn", "lstm"])
def test_a_text_model_does_not_see_ahead(name, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefg" * 50)
    data = fw.load_clients(tmp_path / "a.txt", context=6, partition=fw.Iid(clients=2))
    first, second = fw.model_for(data, name)(torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 1, 1, 1]]))
    assert_close(first[:3], second[:3])
    assert first.shape == (6, 8) and not first[3].equal(second[3])


def test_frozen_parts_stay_and_are_not_sent():
    model = fw.build_model("mlp", (6,), 3, hidden=[4], freeze=["1", "*.bias"])
    result = fw.simulate(model, TRAIN[:1], method="fedavg", rounds=1)
    changed = [name for name, values in result.model.state_dict().items() if not values.equal(model.state_dict()[name])]
    assert (changed, result.figures["bytes_sent"]) == (["3.weight"], 2 * 4 * 12)
    with pytest.raises(ValueError, match="unknown part to freeze 'layer1'"):
        fw.build_model("mlp", (6,), 3, freeze="layer1")


def test_a_model_whose_train_returns_nothing(engine):
    class Own(nn.Linear):
        def train(self, mode=True):
            super().train(mode)

    assert fw.simulate(Own(6, 3), TRAIN, TRAIN, rounds=1, engine=engine).figures["accuracy"] > 0


def test_callbacks_see_the_model_and_can_stop_the_run():
    model, models, rows = mlp(), [], []
    callbacks = [lambda row: models.append(flat(row.model)), rows.append, lambda row: row["round"] == 3 and row.stop()]
    result = fw.simulate(model, TRAIN, TRAIN, eval_every=10, on_round=callbacks)
    assert torch.equal(models[1], flat(fw.simulate(model, TRAIN, rounds=2).model))
    assert result.figures["accuracy"] == fw.simulate(model, TRAIN, TRAIN, rounds=3).figures["accuracy"]
    assert pl.DataFrame(rows)["round"].to_list() == [1, 2, 3]
    with pytest.raises(ValueError, match="model is gone"):
        _ = rows[0].model


@pytest.mark.parametrize("method", ["fedavgm", "ditto"])
def test_early_stopping_keeps_the_best_round_on_validation_rows(method):
    model, validation = (
        mlp(),
        [(x, y.roll(1).where(torch.arange(len(y)) % 2 > 0, y)) for x, y in clients([40] * 3, seed=2)],
    )
    options = {
        "method": method,
        "validation": validation,
        "rounds": 400,
        "early_stopping": fw.EarlyStopping(patience=4),
    }
    result = fw.simulate(model, TRAIN, TRAIN, **options)
    assert result.round == result.history["validation_loss"].arg_min() + 1 == len(result.history) - 4 < 396
    short = fw.simulate(model, TRAIN, TRAIN, method=method, rounds=result.round)
    assert torch.equal(flat(result.model), flat(short.model)) and result.clients["accuracy"].equals(
        short.clients["accuracy"]
    )
    assert all(torch.equal(flat(result.personal[client]), flat(short.personal[client])) for client in short.personal)
    assert fw.simulate(model, TRAIN, [(-x, y) for x, y in TRAIN], **options).round == result.round


def test_early_stopping_holds_out_training_rows_by_itself():
    stopping = fw.EarlyStopping(metric="accuracy", validation_share=0.2)
    result = fw.simulate(mlp(), [*TRAIN, *clients([1])], early_stopping=stopping, rounds=3)
    assert (
        result.clients["train_rows"].to_list() == [24, 20, 32, 1] and result.history["validation_accuracy"].count() == 3
    )


def test_tensorboard_shows_each_round_once_after_a_restart(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for rounds in (4, 3):
        result = fw.simulate(mlp(), TRAIN, TRAIN, rounds=rounds, on_round=fw.TensorBoard(tmp_path))
    logged = reading.EventAccumulator(str(tmp_path)).Reload().Scalars("accuracy")
    assert [each.step for each in logged] == [1, 2, 3]
    assert [each.value for each in logged] == pytest.approx(result.history["accuracy"].to_list())
