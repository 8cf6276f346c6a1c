"""The names that `import fedweave as fw` gives."""

from fedweave.core.errors import ClientWarning, TrainingError
from fedweave.core.parts import LocalProgram, Need, Rule, Schedule, ServerOptimizer, Stage
from fedweave.core.updates import Updates
from fedweave.core.workspace import Workspace
from fedweave.data.federation import Federation, load_clients, split_clients
from fedweave.data.partitions import Dirichlet, Iid, Shards
from fedweave.data.preprocessing import Preprocessing
from fedweave.methods.local.optimizer import LocalTorch
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.method import Method
from fedweave.methods.optimizers import ServerAdagrad, ServerAdam, ServerSgd, ServerTorch, ServerYogi
from fedweave.methods.presets import preset
from fedweave.methods.rules.craft import Craft
from fedweave.methods.rules.mean import Mean
from fedweave.methods.schedules.sync import Sync
from fedweave.methods.stages.nova import FedNova
from fedweave.models.catalogue import build_model
from fedweave.runtimes.simulator import Result, simulate

__all__ = [
    "ClientWarning",
    "Craft",
    "Dirichlet",
    "FedNova",
    "Federation",
    "Iid",
    "LocalProgram",
    "LocalSgd",
    "LocalTorch",
    "Mean",
    "Method",
    "Need",
    "Preprocessing",
    "Result",
    "Rule",
    "Schedule",
    "ServerAdagrad",
    "ServerAdam",
    "ServerOptimizer",
    "ServerSgd",
    "ServerTorch",
    "ServerYogi",
    "Shards",
    "Stage",
    "Sync",
    "TrainingError",
    "Updates",
    "Workspace",
    "build_model",
    "load_clients",
    "preset",
    "simulate",
    "split_clients",
]
