"""The strategy in a real ServerApp, with stock SuperNodes whose ClientApp has never heard of fedweave."""

import json
import runpy

import numpy as np
import pytest

from support import ROOT

PROJECT = """
[project]
name = "halfway"
version = "1.0.0"

[tool.flwr.app]
publisher = "test"
components = { serverapp = "server:app", clientapp = "client:app" }
config = { out = "" }
"""

CLIENT = """
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(message, context):
    (weights,), node = message.content["arrays"].to_numpy_ndarrays(), context.node_config
    weights[node["axis"]] = (weights[node["axis"]] + node["goal"]) / 2
    content = {"arrays": ArrayRecord([weights]), "metrics": MetricRecord({"num-examples": node["rows"]})}
    return Message(RecordDict(content), reply_to=message)
"""

SERVER = """
import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    import fedweave as fw
    from fedweave.flower import Strategy

    arrays, found = ArrayRecord([np.zeros(2, np.float32)]), []
    for method in "craft", fw.Method(schedule=fw.Buffered(size=2)):
        arrays = Strategy(method, fraction_evaluate=0.0).start(grid, arrays, num_rounds=1, timeout=120).arrays
        found.append(arrays["0"].numpy().tolist())
    Path(context.run_config["out"]).write_text(json.dumps(found))
"""


@pytest.mark.deploy
def test_craft_and_fedbuff_drive_stock_supernodes(tmp_path):
    run_app = runpy.run_path(str(ROOT / "benchmarks" / "systems" / "on_stock_flower.py"))["run_app"]
    app, out = tmp_path / "halfway", tmp_path / "found.json"
    app.mkdir()
    for name, text in {"pyproject.toml": PROJECT, "client.py": CLIENT, "server.py": SERVER}.items():
        (app / name).write_text(text)
    nodes = [{"axis": 0, "goal": 8, "rows": 1}, {"axis": 1, "goal": 16, "rows": 3}]
    log = run_app(app, nodes, {"out": str(out)}, tmp_path, 300, FLWR_SUPEREXEC_TASK_POLL_INTERVAL="0.2")
    assert out.exists(), log
    # The moves of 4 and 8 are at right angles, so CRAFT gives each its share of their mean length, 7. FedAvg would
    # reach (1, 6). Then each node goes halfway to its goal again, and the buffer takes half of that.
    craft = np.array([1 / 4, 3 / 4]) * 7
    np.testing.assert_allclose(json.loads(out.read_text()), [craft, craft + ([8, 16] - craft) / 4], rtol=1e-5)
