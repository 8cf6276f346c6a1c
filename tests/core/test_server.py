"""The server alone, driven as a runtime with real messages would drive it."""

import numpy as np
import pytest
import torch

import fedweave as fw
from fedweave.core.flat import Snapshot
from fedweave.core.messages import Answer, Delivery, Report
from fedweave.core.server import Server


class RowMean(fw.Rule):
    def direction(self, updates, state):
        return updates.weights.float() @ updates.matrix, state


def server(sizes=(10, 30, 0), seed=0, **parts):
    model = Snapshot(torch.zeros(2), {"mean": torch.zeros(1)})
    return Server(
        fw.Method(**{"rule": RowMean()} | parts).pipeline(), model, {"all": slice(0, 2)}, np.array(sizes) > 0, seed
    )


def reply(task, update, **fields):
    return Delivery([Report(task.number, **fields)], torch.tensor([update]))


def deliver(hub, task, update, **fields):
    hub.arrive(task.number)
    hub.receive(reply(task, update, **fields))


def test_a_round_by_hand_with_replies_in_any_order():
    hub = server()
    first, second = hub.dispatch()
    deliver(hub, second, [4.0, 0.0], rows=30, buffers={"mean": torch.tensor([8.0])})
    assert not hub.ready
    assert hub.dispatch() == []
    deliver(hub, first, [0.0, 4.0], rows=10)
    assert hub.ready
    assert hub.step().round == 1
    assert hub.state.model.weights.tolist() == [-3.0, -1.0]
    assert hub.state.model.buffers["mean"].tolist() == [6.0]
    assert first.start.weights.tolist() == [0.0, 0.0]


def test_a_repeated_or_misshapen_reply_changes_nothing():
    hub = server()
    first, second = hub.dispatch()
    deliver(hub, first, [1.0, 1.0])
    with pytest.raises(ValueError, match="already ended"):
        hub.arrive(first.number)
    with pytest.raises(ValueError, match="never dispatched"):
        hub.lose(7)
    with pytest.raises(ValueError, match="has not arrived"):
        hub.receive(reply(second, [1.0, 1.0]))
    with pytest.raises(ValueError, match="already delivered"):
        hub.receive(reply(first, [1.0, 1.0]))
    with pytest.raises(ValueError, match="shape"):
        deliver(hub, second, [1.0, 1.0, 1.0])
    with pytest.raises(ValueError, match="must all have been received"):
        hub.step()
    hub.receive(reply(second, [1.0, 1.0]))
    hub.step()
    assert hub.state.model.weights.tolist() == [-1.0, -1.0]


def test_cohorts_are_uniform_over_clients_with_data():
    hub, turns = server(sizes=(1, 0, 100, 5, 5), schedule=fw.Sync(cohort=2)), np.zeros(5)
    for _ in range(1000):
        tasks = hub.dispatch()
        turns[list({task.client for task in tasks})] += 1
        for task in tasks:
            deliver(hub, task, [0.0, 0.0])
        hub.step()
    assert turns.sum() == 2000
    np.testing.assert_allclose(turns, [500, 0, 500, 500, 500], rtol=0.1)


def test_a_step_that_would_ruin_the_model_is_not_taken():
    hub = server(sizes=(1,), server=fw.ServerSgd(lr=1e30))
    deliver(hub, *hub.dispatch(), [1e30, 0.0])
    with pytest.raises(fw.TrainingError, match=r"round 1.*non-finite"):
        hub.step()
    assert hub.state.model.weights.tolist() == [0.0, 0.0]


def test_answers_are_heard_once_and_only_the_tail_is_awaited():
    machine = server(sizes=(10,) * 4, stages=[fw.Superquantile()])
    tasks = machine.dispatch()
    with pytest.raises(ValueError, match="has not arrived"):
        machine.hear([Answer(tasks[0].number)])
    for task in tasks:
        machine.arrive(task.number)
    answers = [
        Answer(task.number, rows=10, loss=loss) for task, loss in zip(machine.unasked, (3, 1, 2, 4), strict=True)
    ]
    with pytest.raises(ValueError, match="already answered"):
        machine.hear([*answers, answers[0]])
    machine.hear(answers)
    machine.brief()
    assert not machine.unasked
    assert [(task.client, task.factor) for task in machine.awaited] == [(0, 2), (3, 2)]
