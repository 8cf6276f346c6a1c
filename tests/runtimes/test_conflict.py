import pytest
import torch

import fedweave as fw
from support import Watch, assert_close, clients, flat, mlp

LAYERS = {"conflict": slice(None), "conflict_layer_0": slice(0, 112), "conflict_layer_2": slice(112, None)}


def opposed_clients():
    return [(x, (x[:, 0] * (1 if at else -1) > 0).long()) for at, (x, _) in enumerate(clients([100] * 6))]


@pytest.mark.parametrize("server", [fw.ServerSgd(), fw.ServerSgd(momentum=0.9), fw.ServerAdam()], ids=repr)
@pytest.mark.parametrize("schedule", [fw.Sync(), fw.Buffered(size=5)], ids=repr)
def test_it_is_the_share_of_updates_against_the_step_really_taken(server, schedule):
    watch = Watch()
    method = fw.Method(schedule=schedule, stages=[watch], server=server)
    result = fw.simulate(mlp(), opposed_clients(), method=method, rounds=25, measure_conflict=True)
    models = [*(seen.context.current.weights for seen in watch.seen), flat(result.model)]
    for column, span in LAYERS.items():
        steps = zip(watch.seen, models, models[1:], strict=False)
        expected = [(seen.matrix[:, span] @ (old - new)[span] < 0).float().mean() for seen, old, new in steps]
        assert_close(result.history[column].to_list(), expected)
    assert result.history["conflict"].max() > 0


def test_the_mean_has_conflict_that_craft_resolves_and_measuring_changes_nothing():
    model, train = mlp(), opposed_clients()
    fedavg, craft = (
        fw.simulate(model, train, method=name, rounds=30, measure_conflict=True) for name in ("fedavg", "craft")
    )
    assert fedavg.history["conflict"].mean() > 0.1
    assert not torch.tensor(craft.history.select(list(LAYERS)).rows()).any()
    unmeasured = fw.simulate(model, train, method="fedavg", rounds=30)
    assert "conflict" not in unmeasured.history.columns
    assert_close(flat(unmeasured.model), flat(fedavg.model))
