"""Rules and stages against their papers' formulas, written out on whole vectors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import trim_mean
from torch.nn import functional as F

import fedweave as fw
from support import Watch, assert_close, clients, flat, full_batch, mlp, plain_update, with_weights

seeds, quick = st.integers(0, 10**6), settings(max_examples=25)


def problem(seed, rows=6, width=10):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(rows, width)) * random.lognormal(0, 0.5, (rows, 1))
    return matrix, random.uniform(1, 9, rows), random.uniform(0.1, 3, rows)


def unit(values):
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def shortest(rows, bounds=None):
    total, start = {"type": "eq", "fun": lambda v: v.sum() - 1}, np.ones(len(rows)) / len(rows)
    options = {"jac": lambda v: 2 * rows @ (v @ rows), "constraints": total, "tol": 1e-15, "options": {"maxiter": 999}}
    return minimize(lambda v: ((v @ rows) ** 2).sum(), start, bounds=bounds or [(0, 1)] * len(rows), **options).x @ rows


def off(vector, other):
    return vector - min(vector @ other, 0) / (other @ other) * other


@quick
@given(seeds, st.sampled_from([0, 0.02, 0.1, 1]))
def test_fedmgda_agrees_with_a_general_solver(seed, epsilon):
    matrix, weights, _ = problem(seed)
    bounds = [(max(share - epsilon, 0), share + epsilon) for share in weights / weights.sum()]
    found, _ = fw.FedMgda(epsilon=epsilon, step="unit")(fw.Updates(matrix, weights))
    assert_close(found, shortest(unit(matrix), bounds))


@quick
@given(seeds, st.integers(2, 14))
def test_config_is_its_pseudo_inverse(seed, rows):
    matrix, weights, _ = problem(seed, rows)
    along = unit(np.linalg.pinv(unit(matrix)) @ np.ones(rows))
    assert_close(fw.ConFig()(fw.Updates(matrix, weights))[0], (matrix @ along).mean() * along)


@quick
@given(seeds, st.integers(0, 3))
def test_fedfv_projects_one_vector_at_a_time(seed, memory):
    state, last = None, {}
    for round_ in range(5):
        matrix, weights, losses = problem(seed + round_, 10)
        cohort, order = np.random.default_rng(seed + round_).permutation(25)[:10], losses.argsort()
        projected = matrix.copy()
        for i in order[:-2]:
            for j in order[order != i]:
                projected[i] = off(projected[i], matrix[j])
        last |= {client: (round_, row) for client, row in zip(cohort, matrix, strict=True)}
        expected = projected.mean(0)
        for then in range(round_ - memory, round_):
            if opposed := [row for when, row in last.values() if when == then and row @ expected < 0]:
                expected = off(expected, sum(opposed))
        found, state = fw.FedFv(keep=0.2, memory=memory)(
            fw.Updates(matrix, weights, losses=losses, clients=cohort), state
        )
        assert_close(found, unit(expected) * np.linalg.norm(matrix.mean(0)))


@pytest.mark.parametrize("seed", range(5))
def test_fedlf_agrees_with_a_general_solver_and_autograd(seed):
    groups, state, last = [slice(0, 15), slice(15, 40)], None, {}
    for round_ in range(7):
        matrix, weights, losses = problem(seed + round_, 3, 40)
        cohort = np.random.default_rng(seed + round_).permutation(9)[:3]
        last |= {client: (round_, row) for client, row in zip(cohort, matrix, strict=True)}
        absent = [row for when, row in last.values() if 0 < round_ - when <= len(last) / 3]
        fairness = torch.func.grad(lambda f: -F.cosine_similarity(f, torch.ones(3), 0))(torch.tensor(losses)).numpy()
        layers = []
        for group in groups:
            rows = [*unit(matrix[:, group]), fairness @ unit(matrix[:, group]), *(row[group] for row in absent)]
            layers.append(shortest(unit(np.array(rows))) * np.linalg.norm(matrix[:, group], axis=1).mean())
        found, state = fw.FedLf()(fw.Updates(matrix, weights, losses=losses, clients=cohort, groups=groups), state)
        assert_close(found, unit(np.concatenate(layers)) * np.linalg.norm(matrix.mean(0)))


@pytest.mark.parametrize("rows", [1, 2, 5, 10, 20])
def test_the_median_and_the_trimmed_mean(rows):
    matrix, weights, _ = problem(0, rows, 9000)
    assert_close(fw.Median()(fw.Updates(matrix, weights))[0], np.median(matrix, 0))
    assert_close(fw.TrimmedMean(share=0.2)(fw.Updates(matrix, weights))[0], trim_mean(matrix, 0.2))


@pytest.mark.parametrize(("rule", "withstands"), [("mean", False), ("median", True), ("trimmed-mean", True)])
def test_a_client_that_sends_the_opposite_of_its_update(rule, withstands):
    class Spiteful(fw.Upload):
        def __call__(self, work):
            if work.client == 0:
                work.blend(work.weights, 21.0, work.start, -20.0, work.weights)

    train = clients([60] * 8)
    result = fw.simulate(mlp(), train, train, method=fw.Method(upload=Spiteful(), rule=rule), rounds=20)
    assert (result.history["accuracy"][-1] > 0.7) == withstands


@pytest.mark.parametrize("q", [0, 0.1, 1, 5])
def test_a_round_of_qfedavg(engine, q):
    model, train = mlp(), clients([10, 40, 25])
    rows = torch.stack([plain_update(model, flat(model), data, 2) for data in train]) * 20
    losses = torch.tensor([F.cross_entropy(model(x), y).item() for x, y in train])
    step = losses**q @ rows / (q * losses ** (q - 1) * rows.square().sum(1) + 20 * losses**q).sum()
    method = fw.Method(local=full_batch(epochs=2).local, stages=[fw.QFedAvg(q=q)])
    assert_close(
        flat(fw.simulate(model, train, method=method, rounds=1, engine=engine).model), flat(model) - step, 1e-6
    )


def test_qfedavg_needs_a_rate_and_losses_that_are_not_negative():
    class Bare(fw.LocalProgram):
        def __call__(self, work, state): ...

    with pytest.raises(ValueError, match="Bare does not state its learning rate"):
        fw.Method(local=Bare(), stages=[fw.QFedAvg()])
    with pytest.raises(ValueError, match="cannot be negative"):
        fw.QFedAvg(lipschitz=1)(fw.Updates(torch.eye(2), losses=[1, -1]))


def test_afl_climbs_and_projects_over_the_whole_population():
    stage, course = fw.Afl(lr=0.1), fw.Course(np.array([2, 4, 6, 8]))
    updates, state = stage(fw.Updates(torch.eye(2), [1, 99], clients=[8, 4], losses=[3, 1], course=course))
    assert_close(state, [0.15, 0.25, 0.15, 0.45])
    assert_close(updates.weights, [0.45 / 0.7, 0.25 / 0.7])
    _, state = stage(fw.Updates(torch.eye(1), clients=[8], losses=[7], course=course), state)
    assert_close(state, [0, 0.05, 0, 0.95])


def test_afl_finds_the_model_that_is_best_for_the_worst_client():
    train = [(torch.zeros(rows, 1), torch.full((rows, 1), mean)) for rows, mean in ((50, 0.0), (50, 0.5), (2, 2.0))]
    method = fw.Method(local=full_batch(lr=0.2).local, stages=[fw.Afl()])
    trained = fw.simulate(torch.nn.Linear(1, 1), train, method=method, loss=F.mse_loss, rounds=300).model
    assert trained.bias.item() == pytest.approx(1, abs=0.02)


def test_fedga_by_hand():
    stage, course = fw.FedGa(step=0.3), fw.Course(np.arange(3), progress=0.5)
    updates, state = stage(fw.Updates(torch.eye(3), [1, 2, 97], validation=[[9, 1], [9, 1], [9, 1]], course=course))
    assert_close(updates.weights, [1 / 3] * 3)
    updates, state = stage(fw.Updates(torch.eye(3), validation=[[3, 1], [2, 1], [0, 1]], course=course), state)
    moved = 1 / 3 + 0.1 * 0.5 * np.array([1, 0.5, -0.5])
    assert_close(updates.weights, moved / moved.sum())
    _, (weights, _) = stage(fw.Updates(torch.eye(2), clients=[2, 1], validation=[[5, 0], [1, 0]], course=course), state)
    assert weights[0] == state[0][0] and weights[2] > state[0][2] and weights.sum() == pytest.approx(1)


def test_fedga_measures_its_gap_on_rows_that_never_train(engine):
    model, watch = mlp(), Watch()
    [(x, y)] = train = clients([10])
    method = fw.Method(local=full_batch().local, stages=[watch, fw.FedGa()])
    fw.simulate(model, train, method=method, rounds=2, engine=engine)
    row_losses = F.cross_entropy(model(x), y, reduction="none")
    held = int((row_losses - watch.seen[0].validation[0, 0]).abs().argmin())
    weights, others = flat(model), torch.arange(10) != held
    for seen in watch.seen:
        trained = weights - plain_update(model, weights, (x[others], y[others]))
        assert_close(seen.matrix[0], weights - trained)
        expected = [F.cross_entropy(with_weights(model, each)(x[held]), y[held]).item() for each in (weights, trained)]
        assert_close(seen.validation[0], expected)
        weights = trained
    assert [seen.course.progress for seen in watch.seen] == [0, 0.5]


def test_fedga_takes_clients_of_one_row_and_data_sets():
    class Computed(torch.utils.data.TensorDataset): ...

    train = [Computed(*data) for data in clients([1, 2, 30])]
    assert fw.simulate(mlp(), train, method="fedga", rounds=3).clients["updates"].to_list() == [3, 3, 3]


@pytest.mark.parametrize("stage", [fw.Afl(), fw.FedGa()], ids=repr)
def test_a_stages_state_survives_a_checkpoint(stage):
    unbroken = resumed = None
    for seed in range(3):
        matrix, weights, losses = problem(seed)
        updates = fw.Updates(matrix, weights, losses=losses, validation=matrix[:, :2])
        (expected, unbroken), (found, resumed) = stage(updates, unbroken), stage(updates, resumed)
        resumed = fw.load_state(fw.dump_state(resumed))
        assert torch.equal(found.weights, expected.weights)
    assert not torch.equal(stage(updates)[0].weights, expected.weights)
