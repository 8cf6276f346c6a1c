"""The names that `import fedweave as fw` gives."""

from fedweave.core.drifting import Drifting
from fedweave.core.errors import ClientWarning, TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.lazy import LazyClients
from fedweave.core.parts import LocalProgram, Need, Rule, Schedule, ServerOptimizer, Stage, Upload
from fedweave.core.updates import Context, Updates
from fedweave.core.workspace import Workspace
from fedweave.data.drift import Drift
from fedweave.data.federation import Federation, load_clients, split_clients
from fedweave.data.partitions import Dirichlet, Iid, Mixtures, Shards
from fedweave.data.preprocessing import Preprocessing
from fedweave.methods.local.optimizer import LocalTorch
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.method import Method
from fedweave.methods.optimizers import ServerAdagrad, ServerAdam, ServerSgd, ServerTorch, ServerYogi
from fedweave.methods.presets import preset
from fedweave.methods.rules.craft import Craft
from fedweave.methods.rules.mean import Mean
from fedweave.methods.schedules.buffered import Buffered
from fedweave.methods.schedules.delayed import Delayed
from fedweave.methods.schedules.mixing import Async
from fedweave.methods.schedules.sync import Sync
from fedweave.methods.schedules.tiers import Tiers
from fedweave.methods.sparsify import Sparsify
from fedweave.methods.stages.clip import Clip
from fedweave.methods.stages.first_order import FirstOrder, WPred
from fedweave.methods.stages.inversion.stage import Inversion
from fedweave.methods.stages.nova import FedNova
from fedweave.methods.stages.staleness_weights import StalenessWeights
from fedweave.models.catalogue import build_model
from fedweave.runtimes.clock import Clock, Late
from fedweave.runtimes.simulator import Result, simulate

__all__ = [
    "Async",
    "Buffered",
    "ClientWarning",
    "Clip",
    "Clock",
    "Context",
    "Craft",
    "Delayed",
    "Dirichlet",
    "Drift",
    "Drifting",
    "FedNova",
    "Federation",
    "FirstOrder",
    "Iid",
    "Inversion",
    "Late",
    "LazyClients",
    "LocalProgram",
    "LocalSgd",
    "LocalTorch",
    "Mean",
    "Method",
    "Mixtures",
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
    "Snapshot",
    "Sparsify",
    "Stage",
    "StalenessWeights",
    "Sync",
    "Tiers",
    "TrainingError",
    "Updates",
    "Upload",
    "WPred",
    "Workspace",
    "build_model",
    "load_clients",
    "preset",
    "simulate",
    "split_clients",
]
