"""Each reply says how many seconds the app's own code took. Every message has a new process, so imports count."""

import time

_BEFORE_IMPORTS = time.perf_counter()

import torch  # noqa: E402
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict  # noqa: E402
from flwr.clientapp import ClientApp  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from .task import batches, mlp  # noqa: E402

_IMPORTING = time.perf_counter() - _BEFORE_IMPORTS

app = ClientApp()


def model_in(message):
    model = mlp()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


def reply(message, began, metrics, **records):
    metrics = MetricRecord(metrics | {"seconds": _IMPORTING + time.perf_counter() - began})
    return Message(RecordDict(records | {"metrics": metrics}), reply_to=message)


@app.train()
def train(message, context):
    began = time.perf_counter()
    model, loader = model_in(message), batches(context.node_config["data"], training=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return reply(message, began, {"num-examples": len(loader.dataset)}, arrays=ArrayRecord(model.state_dict()))


@app.evaluate()
@torch.no_grad()
def evaluate(message, context):
    began = time.perf_counter()
    model, loader = model_in(message).eval(), batches(context.node_config["data"], training=False)
    right, rows = sum((model(x).argmax(1) == y).sum().item() for x, y in loader), len(loader.dataset)
    return reply(message, began, {"num-examples": rows, "accuracy": right / rows})
