import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch import nn

import fedweave as fw
from support import Watch, assert_close, clients, flat, mlp


def test_a_late_update_is_of_the_rows_that_the_client_held_when_it_started(engine):
    model, watch = nn.Linear(1, 1, bias=False), Watch()
    train = [fw.Drifting(torch.zeros(10, 1), torch.zeros(10, 1), torch.ones(10, 1), rate=1.5)] * 2
    method = fw.Method(schedule=fw.Delayed(delays={1: 3}), local=fw.LocalSgd(lr=1), stages=[watch])
    fw.simulate(model, train, method=method, rounds=9, loss=lambda output, _: output.sum(), engine=engine)
    replaced = [
        dict(zip(each.clients.tolist(), each.matrix[:, 0].round().tolist(), strict=True)) for each in watch.seen
    ]
    assert [each[0] for each in replaced] == [0, 1, 3, 4, 6, 7, 9, 10, 10]
    assert [each[1] for each in replaced[3:]] == [0, 1, 3, 4, 6, 7]


def test_drifting_test_data_is_both_sets_pooled(engine):
    [(x, y)] = clients([30])
    model, data = mlp(), [fw.Drifting(x, y, -x, rate=0)]
    result = fw.simulate(model, data, data, rounds=3, engine=engine)
    assert_close(
        result.history["accuracy"][-1], (result.model(torch.cat([x, -x])).argmax(1) == y.repeat(2)).float().mean()
    )
    assert torch.equal(flat(result.model), flat(fw.simulate(model, [(x, y)], rounds=3, engine=engine).model))


@pytest.mark.parametrize(
    ("later", "rate", "message"),
    [
        (torch.zeros(4, 5), 1, "later rows have"),
        (torch.zeros(3, 6), 1, "same number of rows"),
        (torch.zeros(4, 6), -1, "rate"),
    ],
)
def test_later_rows_that_do_not_fit(later, rate, message):
    with pytest.raises(ValueError, match=f"client 0.*{message}"):
        fw.simulate(mlp(), [fw.Drifting(*clients([4])[0], later, rate)])


@pytest.fixture
def svhn(tmp_path):
    """Files of SVHN's layout, in which every pixel of a digit d is 25 d."""
    for name, rows in (("train_32x32.mat", 60), ("TEST_32x32.mat", 40)):
        digits = np.arange(rows) % 10
        x = np.broadcast_to(25 * digits, (32, 32, 3, rows)).astype(np.uint8)
        savemat(tmp_path / name, {"X": x, "y": np.where(digits, digits, 10)[:, None].astype(np.uint8)})
    return tmp_path


def test_svhn_is_read_with_its_ten_as_zero(svhn):
    data = fw.load_clients(svhn, partition=fw.Iid(clients=1), test_share=0, standardise=False)
    x, y = data.train[0]
    assert (x.shape, data.classes) == ((100, 3, 32, 32), list(range(10)))
    assert torch.equal(x[:, 2, 5, 7], 25.0 * y)


@pytest.mark.parametrize("content", [b"", b"MATLAB 5.0 but not really" * 20, {"digitStruct": np.zeros(3)}])
def test_another_matlab_file_is_refused(tmp_path, content):
    path = tmp_path / "other.mat"
    path.write_bytes(content) if isinstance(content, bytes) else savemat(path, content)
    with pytest.raises(ValueError, match=r"other\.mat (cannot be read|must hold)"):
        fw.load_clients(path)


def test_replacements_keep_the_class_and_take_the_first_sources_form(svhn):
    data = fw.load_clients("digits", drift=fw.Drift(path=str(svhn), rate=2))
    [mean], [deviation] = data.preprocessing.mean, data.preprocessing.deviation
    for x, y, later, rate in [*data.train.values(), *data.test.values()]:
        assert (later.shape, rate) == (x.shape, 2)
        assert_close(later[:, 0, 3, 4] * deviation + mean, y * 16 / 9, 1e-4)  # digits' pixels run from 0 to 16
    plain = fw.load_clients("digits")
    assert all(torch.equal(plain.train[name][0], rows.x) for name, rows in data.train.items())


def test_no_replacement_serves_both_to_train_and_to_test(tmp_path):
    np.savez(tmp_path / "first.npz", x=np.zeros((400, 1)), y=np.array(["cat", "dog"] * 200))
    np.savez(tmp_path / "second.npz", x=np.arange(60.0)[:, None], y=np.array(["Dog", "Cat", "Ant"] * 20))
    data = fw.load_clients(tmp_path / "first.npz", drift=fw.Drift(path=str(tmp_path / "second.npz")), standardise=False)
    train, test = ({int(value) for rows in half.values() for value in rows.later} for half in (data.train, data.test))
    assert not train & test
    assert len(train | test) == 40
    assert all(torch.equal(rows.later[:, 0] % 3, 1.0 - rows.y) for rows in data.train.values())


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((20, 8, 8)), np.arange(20) % 9, "rows of class 9"),
        (np.zeros((20, 5)), np.arange(20) % 10, "cannot replace"),
    ],
)
def test_a_second_source_that_does_not_fit(tmp_path, x, y, message):
    np.savez(tmp_path / "second.npz", x=x, y=y)
    with pytest.raises(ValueError, match=message):
        fw.load_clients("digits", drift=fw.Drift(path=str(tmp_path / "second.npz")))
