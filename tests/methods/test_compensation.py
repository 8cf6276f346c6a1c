"""Staleness weights, first-order compensation, W-Pred and sparsification."""

import pytest
import torch

import fedweave as fw
from support import Watch, assert_close, clients, flat, full_batch, mlp, plain_update

LOCAL = full_batch(lr=1.0).local


@pytest.mark.parametrize(("settings", "factor"), [({}, 0.25), ({"exponent": 1}, 1 / 41)])
def test_staleness_weights_are_not_renormalised(settings, factor):
    updates, _ = fw.StalenessWeights(**settings)(fw.Updates(torch.eye(2), [3, 1], staleness=[0, 40]))
    assert_close(fw.Mean()(updates)[0], [0.75, 0.25 * factor])


@pytest.mark.parametrize("kind", [fw.Buffered, fw.Async])
def test_staleness_weights_take_the_place_of_the_schedules_discount(kind):
    model, train = mlp(), clients([10] * 6)
    methods = [fw.Method(schedule=kind(), stages=[fw.StalenessWeights(exponent=2)])]
    methods.append(fw.Method(schedule=kind(exponent=2)))
    assert_close(*(flat(fw.simulate(model, train, method=method, rounds=9).model) for method in methods))


def test_extreme_staleness_gives_no_step_rather_than_an_error():
    updates, _ = fw.StalenessWeights()(fw.Updates(torch.ones(1, 2), staleness=[10**6]))
    assert_close(fw.Mean()(updates)[0], [0, 0], 1e-12)


def test_first_order_by_hand():
    start, current = fw.Snapshot(torch.tensor([1.0, 1.0])), fw.Snapshot(torch.tensor([1.5, 0.0]))
    matrix = torch.tensor([[0.2, -0.1]] * 2)
    updates, _ = fw.FirstOrder()(fw.Updates(matrix, context=fw.Context(current, [start, current])))
    assert_close(updates.matrix, [[0.2 + 4 * 0.04 * 0.5, -0.1 - 4 * 0.01], [0.2, -0.1]])
    assert_close(matrix, [[0.2, -0.1]] * 2)
    with pytest.raises(ValueError, match="context"):
        fw.FirstOrder()(fw.Updates(matrix))


def test_wpred_matches_a_plain_loop(engine):
    model, train = mlp(), clients([20, 20])
    method = fw.Method(schedule=fw.Delayed(delays={1: 3}), local=LOCAL, stages=[fw.WPred(smoothing=0.9)])
    weights, velocity, sent = flat(model), torch.zeros(163), []
    for now in range(9):
        sent.append(weights + 3 * velocity)
        rows = [plain_update(model, weights, train[0], lr=1.0)]
        if now >= 3:
            late = plain_update(model, sent[now - 3], train[1], lr=1.0)
            rows.append(late + 4 * late * late * (weights - sent[now - 3]))
        step = torch.stack(rows).mean(0)
        weights, velocity = weights - step, 0.9 * velocity - 0.1 * step
    assert_close(flat(fw.simulate(model, train, method=method, rounds=9, engine=engine).model), weights, 1e-4)


def test_under_a_buffer_wpred_looks_ahead_by_the_last_delay_and_nothing_is_discounted():
    model, train, before, after = mlp(), clients([20, 20]), Watch(), Watch()
    method = fw.Method(schedule=fw.Buffered(size=1), local=LOCAL, stages=[before, fw.WPred(smoothing=0.9), after])
    clock = fw.Clock(durations="fixed", slowness={1: 2.3})
    fw.simulate(model, train, method=method, rounds=7, clock=clock)
    assert [each.staleness.item() for each in before.seen] == [0, 0, 2, 1, 0, 2, 1]
    versions, velocity = [each.context.current.weights for each in before.seen], torch.zeros(163)
    for now in range(3):
        assert_close(versions[now] - versions[now + 1], after.seen[now].matrix[0])
        velocity = 0.9 * velocity + 0.1 * (versions[now + 1] - versions[now])
    assert_close(before.seen[5].context.starts[0].weights, versions[3] + 2 * velocity)


def uploaded(upload, engine):
    torch.manual_seed(0)
    model, watch = torch.nn.Linear(600, 3), Watch()
    method = fw.Method(local=LOCAL, upload=upload, stages=[watch])
    result = fw.simulate(model, clients([20], (600,)), method=method, rounds=1, engine=engine)
    return watch.seen[0].matrix[0], result.history["bytes_sent"][0]


def test_a_sparse_upload_holds_only_the_largest_values(engine):
    (whole, all_bytes), (sparse, fewer_bytes) = uploaded(None, engine), uploaded(fw.Sparsify(share=0.99), engine)
    assert_close(sparse, torch.where(whole.abs() >= whole.abs().topk(19).values[-1], whole, 0))
    assert (all_bytes, fewer_bytes) == (2 * 1803 * 4, 1803 * 4 + 19 * 8)


def test_noise_is_on_the_kept_values_and_as_large_as_they_are(engine):
    clean, noisy = (uploaded(fw.Sparsify(share=0.5, noise=noise), engine)[0] for noise in (0, 2))
    assert torch.equal(clean == 0, noisy == 0)
    assert (noisy - clean).norm() / clean.norm() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_short_batch_can_take_a_short_step(engine, momentum):
    model, train = mlp(), clients([5])
    local = fw.LocalSgd(lr=0.4, batch_size=20, momentum=momentum, scale_short_batches=True)
    trained = fw.simulate(model, train, method=fw.Method(local=local), rounds=1, engine=engine).model
    assert_close(flat(model) - flat(trained), plain_update(model, flat(model), train[0], lr=0.1))
