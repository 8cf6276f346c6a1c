import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.core.randomness import global_state
from fedweave.methods.stages.inversion.switch import Switch
from fedweave.methods.stages.inversion.uniqueness import Peers
from support import Forward, Watch, assert_close, clients, flat, mlp, plain_update

QUICK = {"iterations": 5, "warm_iterations": 2}


def skewed():
    """Six clients, of which the last alone holds class 2."""
    [(x, y)] = clients([600])
    common = [(x[y == label][at::3][:40], y[y == label][:40]) for at in range(3) for label in (0, 1)]
    return [*common[:5], (x[y == 2][:40], y[y == 2][:40])]


def late_rows(stage, local=None, rounds=30, delay=15, train=None, **parts):
    """The result, and for each late row its context, raw update and estimate."""
    torch.manual_seed(0)
    before, after = Watch(), Watch()
    local = local or fw.LocalSgd(lr=0.1, batch_size="full", epochs=4)
    method = fw.Method(schedule=fw.Delayed(delays={5: delay}), local=local, stages=[before, stage, after], **parts)
    result = fw.simulate(mlp(), train or skewed(), method=method, rounds=rounds)
    pairs = zip(before.seen, after.seen, strict=True)
    return result, [
        (a.context, a.matrix[a.staleness > 0][0], b.matrix[a.staleness > 0][0]) for a, b in pairs if a.staleness.any()
    ]


def errors(rows, steps=4, **sgd):
    """The raw updates' and the estimates' distance from what the late client would have sent on time."""
    truth = [
        plain_update(mlp(), context.current.weights, skewed()[5], steps, **{"lr": 0.1} | sgd) for context, _, _ in rows
    ]
    return [sum(float(row[at].dist(true)) for row, true in zip(rows, truth, strict=True)) for at in (1, 2)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"estimate": "replay"}, {"distance": "l1"}, {"gradients": 4}, {"remembered": 0}, {"keep": 0.5}],
    ids=str,
)
def test_the_estimate_is_nearer_the_fresh_update_than_the_raw_one_is(settings):
    result, rows = late_rows(fw.Inversion(**settings), rounds=22)
    raw, estimated = errors(rows)
    assert estimated < 0.6 * raw
    assert result.history["inverted"].to_list() == [0] * 15 + [1] * 7


def test_it_works_with_mini_batches_and_momentum():
    _, rows = late_rows(fw.Inversion(), fw.LocalSgd(lr=0.02, batch_size=10, epochs=2, momentum=0.8))
    raw, estimated = errors(rows, 8, lr=0.02, momentum=0.8)
    assert estimated < 0.6 * raw


def test_it_works_on_sparse_uploads():
    result, rows = late_rows(fw.Inversion(), upload=fw.Sparsify(share=0.7), rounds=22)
    raw, estimated = errors(rows)
    assert estimated < raw
    assert result.history["inversion_residual"].max() < 0.2


def test_the_estimate_is_what_moves_the_model_and_a_buffer_does_not_discount_it():
    after, model = Watch(), mlp()
    method = fw.Method(schedule=fw.Buffered(size=2), stages=[fw.Inversion(iterations=30), after])
    result = fw.simulate(model, skewed(), method=method, rounds=6)
    assert result.history["inverted"].sum() > 4
    assert all(torch.equal(each.compensated, each.staleness > 0) for each in after.seen)
    assert_close(flat(result.model), flat(model) - sum(each.matrix.mean(0) for each in after.seen))


def test_an_unmoved_model_keeps_the_update_however_poor_the_fit():
    class Still(fw.Rule):
        def direction(self, updates, state):
            return torch.zeros(163), state

    result, rows = late_rows(fw.Inversion(**QUICK, lr=0.5), rule=Still(), rounds=5, delay=2)
    assert result.history["inversion_residual"].min() > 0.1
    for _, raw, estimate in rows:
        assert_close(estimate, raw, 1e-6)


def test_a_warm_start_fits_better_than_a_cold_one_of_equal_length():
    warm, cold = (late_rows(fw.Inversion(iterations=8, warm_iterations=8, remembered=n))[0] for n in (1, 0))
    assert warm.history["inversion_residual"][-1] < 0.5 * cold.history["inversion_residual"][-1]


def test_a_fit_that_explains_nothing_falls_back_to_the_raw_update():
    class Scramble(fw.Stage):
        def __call__(self, updates, state=None):
            return updates.replace(matrix=1e-6 * updates.matrix.roll(50, 1)), state

    model, schedule = mlp(), fw.Buffered(size=2)
    stages = [Scramble()], [Scramble(), fw.Inversion(**QUICK)]
    raw, inverted = (
        fw.simulate(model, skewed(), method=fw.Method(schedule=schedule, stages=s), rounds=4) for s in stages
    )
    assert inverted.history["inversion_fallbacks"].sum() > 0 == inverted.history["inverted"].sum()
    assert torch.equal(flat(raw.model), flat(inverted.model))


def test_the_uniqueness_test_equals_its_definition():
    for spread in (0.1, 1, 10):
        rows, peers = torch.randn(30) + spread * torch.randn(5, 30), Peers()
        for row in rows:
            peers.add(0, row)
        among = (1 - F.normalize(rows) @ F.normalize(rows).T).sum() / 20
        for update in rows.mean(0) + spread * torch.logspace(-1, 1, 20)[:, None] * torch.randn(20, 30):
            assert peers.find_unusual(0, update) == bool((1 - F.cosine_similarity(rows, update[None])).mean() > among)
    assert peers.find_unusual(1, rows[0])


def test_only_a_client_with_unusual_data_passes_the_uniqueness_test():
    [(x, y)] = clients([900])
    usual = [(x[y < 2][at::6], y[y < 2][at::6]) for at in range(6)]
    everything = (x[y < 2], y[y < 2])
    for last, inverted in ((everything, 0), (skewed()[5], 4)):
        result, _ = late_rows(fw.Inversion(uniqueness=True), train=[*usual[:5], last], rounds=6, delay=2)
        assert result.history["inverted"].sum() == inverted


def test_the_switch_needs_three_losses_in_a_row_and_then_blends_over_a_tenth_of_the_rounds():
    switch = Switch()
    for version, raw_error in enumerate([0.8, 0.8, 0.95, 0.8, 0.8], 35):
        switch.judge(version, raw_error, 1.0)
    assert switch.share(40) == 1
    switch.judge(40, 0.8, 1.0)
    assert [switch.share(version) for version in range(40, 46)] == [1, 0.75, 0.5, 0.25, 0, 0]


def test_poor_estimates_are_switched_off_but_not_under_drift():
    poor = fw.Inversion(switch_back=True, estimate="replay", rows=1, iterations=30, warm_iterations=5)
    result, rows = late_rows(poor, train=clients([40] * 6), delay=1, rounds=10)
    assert result.history["inversion_share"].to_list() == [1] * 5 + [0] * 5  # judged in the rounds 3, 4 and 5
    assert torch.equal(*rows[-1][1:])
    drifting = [fw.Drifting(x, y, x.clone()) for x, y in clients([40] * 6)]
    assert set(late_rows(poor, train=drifting, delay=1, rounds=10)[0].history["inversion_share"]) == {1}


def test_good_estimates_stay_on():
    result, _ = late_rows(fw.Inversion(switch_back=True), delay=4, rounds=16)
    assert set(result.history["inversion_share"]) == {1}


def sequence_model(layer):
    return Forward(lambda m, x: m.head(m.run(m.layer, x)), layer=layer, head=nn.Linear(4, 3), run=_last_step)


def _last_step(layer, x):
    output = layer(x)
    return (output[0] if isinstance(output, tuple) else output)[:, -1]


MODELS = {
    "lenet": (lambda: fw.build_model("lenet", (1, 8, 8), 3), (1, 8, 8)),
    "resnet": (lambda: fw.build_model("resnet8", (1, 8, 8), 3), (1, 8, 8)),
    "BatchNorm": (lambda: mlp(nn.BatchNorm1d(16)), (6,)),
    "lstm": (lambda: sequence_model(nn.LSTM(4, 4, batch_first=True)), (3, 4)),
    "gru": (lambda: sequence_model(nn.GRU(4, 4, batch_first=True)), (3, 4)),
    "transformer": (lambda: sequence_model(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)), (3, 4)),
    "branching": (lambda: Forward(lambda m, x: m.a(x) if x.sum() > -1e9 else x, a=mlp()), (6,)),
    "always random": (lambda: Forward(lambda m, x: m.a(x + 0.01 * torch.randn_like(x)), a=mlp()), (6,)),
    "in place": (lambda: Forward(lambda m, x: m.a(x.mul_(2)), a=mlp(nn.ReLU(inplace=True))), (6,)),
    "bfloat16": (lambda: mlp().bfloat16(), (6,)),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_model_with_continuous_inputs(name):
    build, shape = MODELS[name]
    model, train = build(), clients([1, 9, 12], shape)
    method = fw.Method(
        schedule=fw.Delayed(delays={0: 1, 2: 2}),
        stages=[fw.Inversion(iterations=25, warm_iterations=3, switch_back=True)],
    )
    before = global_state()
    one, two = (fw.simulate(model, train, method=method, rounds=4, workers=workers) for workers in (1, 2))
    assert one.history["inverted"].sum() >= 3
    assert torch.equal(flat(one.model), flat(two.model))
    assert global_state() == before
    assert one.model.state_dict().keys() == model.state_dict().keys()


def test_refusals_come_before_any_training():
    tokens = [(torch.randint(9, (8, 5)), torch.randint(3, (8,)))]
    with pytest.raises(ValueError, match=r"inversion cannot.*inputs, which must be real numbers.*tokens"):
        fw.simulate(fw.build_model("lstm", (5,), 3, vocabulary=9), tokens, method="inversion")
    with pytest.raises(ValueError, match=r"torch does more than that; use the local program sgd"):
        fw.simulate(mlp(), clients([8]), method=fw.Method(local=fw.LocalTorch(), stages=[fw.Inversion()]))
    with pytest.raises(ValueError, match="not a differentiable function of its input"):
        fw.simulate(Forward(lambda m, x: m.a(x.detach()), a=mlp()), clients([8]), method="inversion")
    with pytest.raises(ValueError, match="only within a run"):
        fw.Inversion()(fw.Updates(torch.ones(1, 2), context=fw.Context(None, [None])))


def test_synthetic_data_does_not_show_when_the_state_is_printed():
    states = []

    class Shown(fw.Inversion):
        def after_step(self, before, after, state):
            states.append(state)
            return state

    late_rows(Shown(**QUICK, lr=0.5, switch_back=True), rounds=4, delay=2)
    assert states[-1].sets
    assert "tensor" not in repr(states[-1]) + repr(states[-1].sets)


def test_an_own_program_that_reads_values_without_saying_so_is_refused_before_training():
    class Normalised(fw.LocalSgd):
        def __call__(self, work, state):
            work.length(work.weights)

    with pytest.raises(ValueError, match="Normalised reads the values"):
        fw.simulate(mlp(), clients([9, 9]), method=fw.Method(local=Normalised(), stages=[fw.Inversion()]))
