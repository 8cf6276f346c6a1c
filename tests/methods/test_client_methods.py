"""Local programs against the same training in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

import fedweave as fw
from support import Forward, Watch, assert_close, clients, flat, full_batch, mlp, plain_local, with_weights

SIZES = [10, 30, 20]
SHARES = torch.tensor(SIZES) / 60


def run(model, train, local, rounds=1, test=None, **options):
    return fw.simulate(model, train, test, method=fw.Method(local=local), rounds=rounds, **options)


def gradient(model, weights, data, objective=lambda model, x, y: F.cross_entropy(model(x), y)):
    model = with_weights(model, weights)
    return torch.cat([each.flatten() for each in torch.autograd.grad(objective(model, *data), model.parameters())])


def accuracy(model, data):
    return (model.eval()(data[0]).argmax(1) == data[1]).float().mean().item()


@pytest.mark.parametrize("name", ["fedprox", "fedsam", "fedsam-omg", "ditto", "ditto-craft", "scaffold", "fedga"])
@pytest.mark.parametrize("model", ["mlp", "lenet"])
def test_it_takes_the_compiled_path_and_both_paths_agree(name, model):
    train, model = clients([25, 45, 7], (1, 8, 8)), fw.build_model(model, (1, 8, 8), 3)
    auto, general = (
        fw.simulate(model, train, train, method=name, rounds=3, engine=path) for path in ("auto", "general")
    )
    assert auto.engine.path == "compiled"
    assert_close(flat(auto.model), flat(general.model), 1e-4)
    for column in ("train_loss", "test_loss"):
        assert_close(auto.history[column].to_list(), general.history[column].to_list(), 1e-4)


@pytest.mark.parametrize("settings", [{}, {"max_norm": 0.05}, {"momentum": 0.9, "weight_decay": 0.1}])
def test_fedsam(engine, settings):
    model, [data] = mlp(), clients([30])
    weights, velocity = flat(model), 0
    for _ in range(3):
        first = gradient(model, weights, data)
        second = gradient(model, weights + 0.5 * first / (first.norm() + 1e-7), data)
        second *= min(1, settings.get("max_norm", 10) / second.norm())
        velocity = settings.get("momentum", 0) * velocity + second + settings.get("weight_decay", 0) * weights
        weights = weights - 0.05 * velocity
    result = run(model, [data], fw.FedSam(rho=0.5, batch_size="full", epochs=3, **settings), engine=engine)
    assert_close(flat(result.model), weights)


def test_fedsams_second_pass_changes_neither_statistics_nor_the_reported_loss():
    model, train = mlp(nn.BatchNorm1d(16)), clients([30])
    sam, plain = (run(model, train, kind(batch_size="full")) for kind in (fw.FedSam, fw.LocalSgd))
    assert torch.equal(sam.model[1].running_var, plain.model[1].running_var)
    assert sam.history["train_loss"][0] == plain.history["train_loss"][0]


def test_ditto(engine):
    model, train = mlp(), clients(SIZES)
    weights, personal = flat(model), [flat(model)] * 3
    for _ in range(3):
        for _ in range(2):
            personal = [
                v - 0.05 * (gradient(model, v, d) + 2 * (v - weights)) for v, d in zip(personal, train, strict=True)
            ]
        sgd = lambda parameters: torch.optim.SGD(parameters, 0.05)  # noqa: E731
        weights = SHARES @ torch.stack([plain_local(with_weights(model, weights), data, 2, sgd) for data in train])
    result = run(model, train, fw.Ditto(pull=2, batch_size="full", epochs=2), 3, train, engine=engine)
    assert_close(flat(result.model), weights)
    for client, (x, y) in enumerate(train):
        assert_close(flat(result.personal[client]), personal[client])
        assert_close(result.clients["test_loss"][client], F.cross_entropy(result.personal[client](x), y).item())


def test_dittos_global_model_is_fedavgs_and_its_personal_ones_have_their_own_statistics():
    model, train = (
        nn.Sequential(nn.BatchNorm1d(6), mlp()),
        [(x + 5 * at, y) for at, (x, y) in enumerate(clients(SIZES))],
    )
    ditto, fedavg = (run(model, train, kind(), 30) for kind in (fw.Ditto, fw.LocalSgd))
    torch.testing.assert_close(ditto.model.state_dict(), fedavg.model.state_dict(), rtol=0, atol=0)
    assert ditto.history["train_loss"].equals(fedavg.history["train_loss"])
    assert [round(own[0].running_mean.mean().item()) for own in ditto.personal.values()] == [0, 5, 10]
    assert not fedavg.personal


def test_personal_models_follow_the_clients_names_and_newcomers_get_the_global_one(engine):
    [(x, y)] = clients([40])
    train = {"a": (x, y), "b": (x, (y + 1) % 3)}
    test = {"new": train["a"], "b": train["b"], "a": train["a"]}
    result = run(mlp(), train, fw.Ditto(), 40, test, engine=engine)
    found = dict(result.clients.select("client", "accuracy").rows())
    assert min(found["a"], found["b"]) > 0.8
    assert found["new"] == pytest.approx(accuracy(result.model, test["new"]))


def test_test_clients_that_cannot_be_paired_are_not_given_a_strangers_model():
    train = clients(SIZES)
    with pytest.warns(fw.ClientWarning, match="scored on the global model"):
        result = run(mlp(), train, fw.Ditto(), 5, train[1:])
    assert result.clients["accuracy"][0] == pytest.approx(accuracy(result.model, train[1]))


def test_scaffold_with_some_clients_absent(engine):
    model, train, watch = mlp(), clients(SIZES), Watch()
    method = fw.Method(
        schedule=fw.Sync(cohort=2), local=fw.Scaffold(lr=0.05, batch_size="full", epochs=3), stages=[watch]
    )
    result = fw.simulate(model, train, method=method, rounds=5, engine=engine)
    weights, own = flat(model), torch.zeros(3, len(flat(model)))
    for seen in watch.seen:
        shared, ends = own.mean(0), []
        for client in seen.clients:
            end = weights
            for _ in range(3):
                end = end - 0.05 * (gradient(model, end, train[client]) - own[client] + shared)
            own[client] += (weights - end) / (3 * 0.05) - shared
            ends.append(end)
        weights = seen.weights.float() @ torch.stack(ends)
    assert_close(flat(result.model), weights)
    assert result.history["bytes_sent"][-1] == 2 * (3 + 4 * 4) * 4 * len(weights)


def test_scaffold_reaches_the_optimum_from_which_fedavg_drifts():
    train = [(torch.tensor([[slope]]), torch.tensor([[target]])) for slope, target in ((1.0, 1.0), (3.0, -3.0))]
    found = [
        run(nn.Linear(1, 1, bias=False), train, kind(lr=0.02, epochs=20), 100, loss=F.mse_loss).model.weight.item()
        for kind in (fw.Scaffold, fw.LocalSgd)
    ]
    assert found[0] == pytest.approx(-0.8, abs=1e-3) and found[1] > -0.5


def test_fedbn():
    model, train = mlp(nn.BatchNorm1d(16)), [(x + at, y) for at, (x, y) in enumerate(clients(SIZES))]
    own = [copy.deepcopy(model) for _ in train]
    for _ in range(3):
        for each, (x, y) in zip(own, train, strict=True):
            each.zero_grad()
            F.cross_entropy(each(x), y).backward()
            torch.optim.SGD(each.parameters(), 0.05).step()
        for at in (0, 3):
            mean = SHARES @ torch.stack([flat(each[at]) for each in own])
            for each in own:
                nn.utils.vector_to_parameters(mean.clone(), each[at].parameters())
    result = run(model, train, fw.FedBn(batch_size="full"), 3, train)
    for client, (each, (x, y)) in enumerate(zip(own, train, strict=True)):
        assert_close(flat(result.personal[client]), flat(each))
        assert_close(result.personal[client][1].running_mean, each[1].running_mean)
        assert_close(result.clients["test_loss"][client], F.cross_entropy(each.eval()(x), y).item())


def test_fedbn_keeps_any_named_layer_and_says_when_there_is_none(engine):
    model, train = mlp(), clients(SIZES)
    first, second, _ = run(model, train, fw.FedBn(layers=["2"]), 3, engine=engine).personal.values()
    assert torch.equal(flat(first[0]), flat(second[0])) and not torch.equal(flat(first[2]), flat(second[2]))
    with pytest.warns(UserWarning, match="no BatchNorm"):
        assert not run(model, train, fw.FedBn()).personal
    with pytest.raises(ValueError, match="unknown module 'head'"):
        run(model, train, fw.FedBn(layers=["head"]))


def test_fediir():
    model, train = mlp(), clients(SIZES)
    weights, mean = flat(model), 0

    def of_classifier(model, x, y):
        errors, features = (model(x).softmax(1) - F.one_hot(y, 3)) / len(y), model[:2](x)
        return torch.cat([(errors.T @ features).flatten(), errors.sum(0)])

    def objective(model, x, y):
        return F.cross_entropy(model(x), y) + 2 * (of_classifier(model, x, y) - mean).square().sum()

    for _ in range(3):
        answers = [of_classifier(with_weights(model, weights), *data).detach() for data in train]
        mean = 0.6 * mean + 0.4 * SHARES @ torch.stack(answers)
        weights = weights - 0.05 * SHARES @ torch.stack([gradient(model, weights, data, objective) for data in train])
    assert_close(flat(run(model, train, fw.FedIir(penalty=2, smoothing=0.6, batch_size="full"), 3).model), weights)


def test_the_classifier_is_the_last_linear_layer_to_run_rather_than_to_be_defined():
    model = Forward(lambda m, x: m.head(m.body(x)), head=nn.Linear(8, 3), body=nn.Linear(6, 8), spare=nn.Linear(1, 1))
    assert fw.FedIir().fitted(model, *clients([4])[0]).classifier == "head"


def test_fedsrs_objective():
    (x, y), program = clients([30])[0], fw.FedSr(dimensions=5, length_penalty=0.3, class_penalty=0.7)
    model = program.prepare(mlp(), x)
    head, work = model[2], type("Work", (), {"loss": staticmethod(F.cross_entropy)})
    assert (head.log_scale.exp(), head.class_means.abs().max(), head.class_deviations.mean()) == (1, 0, 1)
    nn.utils.vector_to_parameters(0.5 * torch.randn_like(flat(head)), head.parameters())
    program = program.fitted(mlp(), x, y)
    torch.manual_seed(1)
    found = program.objective(work, model, x, y)
    torch.manual_seed(1)
    mean, raw = head.encoder(model[:2](x)).chunk(2, 1)
    z, scale = mean + F.softplus(raw) * torch.randn_like(mean), head.log_scale.exp()
    theirs = Normal(head.class_means[y], F.softplus(head.class_deviations[y]))
    divergence = kl_divergence(Normal(scale * mean, scale * F.softplus(raw)), theirs).sum(1).mean()
    assert_close(found, F.cross_entropy(head.classifier(z), y) + 0.3 * z.norm(dim=1).mean() + 0.7 * divergence)
    drawn = [head.classifier(mean + F.softplus(raw) * noise).softmax(1) for noise in head.draws]
    assert len(drawn) == 20
    assert_close(model.eval()(x).exp(), torch.stack(drawn).mean(0))


@pytest.mark.parametrize("name", ["fedsr", "stablefdg"])
def test_a_prepared_model_is_the_result_and_can_be_rebuilt(name):
    train, model = clients([30, 21], (1, 8, 8)), fw.build_model("lenet", (1, 8, 8), 3)
    before, result = flat(model), fw.simulate(model, train, train, method=name, rounds=2)
    assert torch.equal(flat(model), before) and len(flat(result.model)) > len(before)
    rebuilt = fw.preset(name).local.prepare(copy.deepcopy(model), torch.zeros(2, 1, 8, 8))
    rebuilt.load_state_dict(result.model.state_dict())
    x, y = train[0]
    assert_close(F.cross_entropy(rebuilt.eval()(x), y).item(), result.clients["test_loss"][0])


@pytest.mark.parametrize("name", ["fediir", "fedsr", "stablefdg"])
def test_a_model_or_task_that_does_not_fit_is_refused(name):
    convolution = nn.Sequential(nn.Conv2d(1, 3, 8), nn.Flatten())
    with pytest.raises(ValueError, match=f"{name} needs a Linear layer"):
        fw.simulate(convolution, clients([9], (1, 8, 8)), method=name)
    if name != "fediir":
        with pytest.raises(ValueError, match="one class label per row"):
            fw.simulate(mlp(), [(torch.randn(9, 6), torch.randn(9, 3))], method=name, loss=F.mse_loss)


def test_the_rate_may_decay_in_stairs():
    assert [fw.LocalSgd(lr=1, lr_decay=0.5, lr_decay_every=2).rate_at(version) for version in range(5)] == [
        1,
        1,
        0.5,
        0.5,
        0.25,
    ]


def test_an_own_objective_sees_the_model():
    class Ridge(fw.LocalSgd):
        def objective(self, work, model, x, y):
            return work.loss(model(x), y) + 0.25 * sum(each.square().sum() for each in model.parameters())

    model, train = mlp(), clients(SIZES)
    result = run(model, train, Ridge(batch_size="full"), 2)
    assert_close(flat(result.model), flat(run(model, train, full_batch(weight_decay=0.5).local, 2).model))
    assert result.engine == ("general", "the local program Ridge runs the model itself")


def test_a_personal_model_that_diverges_is_named_and_not_kept(engine):
    with pytest.raises(fw.TrainingError, match=r"clients 0, 1 \(training diverged"):
        run(mlp(), clients([60, 60]), fw.Ditto(pull=1000, batch_size=2), 4, engine=engine)


def test_fediirs_answer_keeps_its_digits_over_many_bfloat16_batches():
    class Noting(fw.FedIir):
        def __call__(self, work, state):
            means.append(work.brief)

    means, model, train = [], mlp(), clients([3000])
    for dtype in (torch.float32, torch.bfloat16):
        run(copy.deepcopy(model).to(dtype), train, Noting(batch_size=4))
    assert means[0].dist(means[1]) < 0.01 * means[0].norm()


def test_a_side_head_that_runs_last_is_not_the_classifier():
    model = Forward(lambda m, x: [m.head(x), m.side(x)][0], head=nn.Linear(6, 3), side=nn.Linear(6, 3))
    assert fw.FedSr().fitted(model, *clients([4])[0]).classifier == "head"
    with pytest.raises(ValueError, match="leads to the output, and 'side' is not one"):
        run(model, clients([4]), fw.FedIir(classifier="side"))


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        (lambda updates, state: updates.mean(), r"Own must return a pair \(Tensor, state\), not \(Tensor\)"),
        (lambda updates, state: (updates.mean().numpy(), state), r"not \(ndarray, NoneType\)"),
        (lambda updates, state: (updates.mean(), updates.notes.update(accuracy=7)), "already has a column 'accuracy'"),
    ],
)
def test_slips_in_an_own_rule_are_named(direction, message):
    class Own(fw.Rule):
        def direction(self, updates, state):
            return direction(updates, state)

    with pytest.raises(ValueError, match=message):
        fw.simulate(mlp(), clients(SIZES), method=fw.Method(rule=Own()), rounds=1)
