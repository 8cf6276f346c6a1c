"""The names that `import fedweave as fw` gives."""

from fedweave.clusters.settings import Distillation, Network, Outage
from fedweave.core.drifting import Drifting
from fedweave.core.errors import ClientWarning, TrainingError
from fedweave.core.flat import Snapshot
from fedweave.core.lazy import LazyClients
from fedweave.core.local import LocalProgram, Shared, Upload
from fedweave.core.parts import Need, Rule, Screen, ServerOptimizer, Stage
from fedweave.core.schedule import Schedule
from fedweave.core.stored import dump_state, load_state, storable
from fedweave.core.updates import Context, Course, Updates
from fedweave.core.workspace import Workspace
from fedweave.data.augment import Augment
from fedweave.data.drift import Drift
from fedweave.data.federation import Federation, load_clients, split_clients
from fedweave.data.partitions import Dirichlet, Iid, Mixtures, Shards
from fedweave.data.preprocessing import Preprocessing
from fedweave.data.rotation import Rotated
from fedweave.engine.losses import token_loss
from fedweave.methods.local.ditto import Ditto
from fedweave.methods.local.dpsgd import DpSgd
from fedweave.methods.local.fedbn import FedBn
from fedweave.methods.local.fediir import FedIir
from fedweave.methods.local.fedsr import FedSr
from fedweave.methods.local.function import LocalFunction
from fedweave.methods.local.optimizer import LocalTorch
from fedweave.methods.local.sam import FedSam
from fedweave.methods.local.scaffold import Scaffold
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.local.stablefdg.program import StableFdg
from fedweave.methods.method import Method
from fedweave.methods.optimizers import ServerAdagrad, ServerAdam, ServerSgd, ServerTorch, ServerYogi
from fedweave.methods.presets import preset
from fedweave.methods.rules.config import ConFig
from fedweave.methods.rules.craft import Craft
from fedweave.methods.rules.fedfv import FedFv
from fedweave.methods.rules.fedlf import FedLf
from fedweave.methods.rules.mean import Mean
from fedweave.methods.rules.mgda import FedMgda
from fedweave.methods.rules.omg import Omg
from fedweave.methods.rules.robust import Median, TrimmedMean
from fedweave.methods.schedules.buffered import Buffered
from fedweave.methods.schedules.delayed import Delayed
from fedweave.methods.schedules.mixing import Async
from fedweave.methods.schedules.sync import Sync
from fedweave.methods.schedules.tiers import Tiers
from fedweave.methods.sparsify import Sparsify
from fedweave.methods.stages.afl import Afl
from fedweave.methods.stages.clip import Clip
from fedweave.methods.stages.fedga import FedGa
from fedweave.methods.stages.first_order import FirstOrder, WPred
from fedweave.methods.stages.inversion.stage import Inversion
from fedweave.methods.stages.nova import FedNova
from fedweave.methods.stages.qfedavg import QFedAvg
from fedweave.methods.stages.staleness_weights import StalenessWeights
from fedweave.methods.stages.superquantile import Superquantile, superquantile
from fedweave.models.catalogue import build_model
from fedweave.privacy.guarantee import Guarantee
from fedweave.privacy.settings import Privacy
from fedweave.report.page import Report
from fedweave.runs.predicting import predict
from fedweave.runtimes.callbacks import Round, TensorBoard
from fedweave.runtimes.clock import Clock, Late
from fedweave.runtimes.clusters.cluster import Cluster
from fedweave.runtimes.clusters.result import ClusterResult
from fedweave.runtimes.clusters.simulate import simulate_clusters
from fedweave.runtimes.comparison.compare import Comparison, compare
from fedweave.runtimes.leave_out import Generalisation, leave_one_domain_out
from fedweave.runtimes.result import Result
from fedweave.runtimes.scorers import Metric
from fedweave.runtimes.settings import EarlyStopping
from fedweave.runtimes.setup import model_for
from fedweave.runtimes.simulate import evaluate, simulate

__all__ = [
    "Afl",
    "Async",
    "Augment",
    "Buffered",
    "ClientWarning",
    "Clip",
    "Clock",
    "Cluster",
    "ClusterResult",
    "Comparison",
    "ConFig",
    "Context",
    "Course",
    "Craft",
    "Delayed",
    "Dirichlet",
    "Distillation",
    "Ditto",
    "DpSgd",
    "Drift",
    "Drifting",
    "EarlyStopping",
    "FedBn",
    "FedFv",
    "FedGa",
    "FedIir",
    "FedLf",
    "FedMgda",
    "FedNova",
    "FedSam",
    "FedSr",
    "Federation",
    "FirstOrder",
    "Generalisation",
    "Guarantee",
    "Iid",
    "Inversion",
    "Late",
    "LazyClients",
    "LocalFunction",
    "LocalProgram",
    "LocalSgd",
    "LocalTorch",
    "Mean",
    "Median",
    "Method",
    "Metric",
    "Mixtures",
    "Need",
    "Network",
    "Omg",
    "Outage",
    "Preprocessing",
    "Privacy",
    "QFedAvg",
    "Report",
    "Result",
    "Rotated",
    "Round",
    "Rule",
    "Scaffold",
    "Schedule",
    "Screen",
    "ServerAdagrad",
    "ServerAdam",
    "ServerOptimizer",
    "ServerSgd",
    "ServerTorch",
    "ServerYogi",
    "Shards",
    "Shared",
    "Snapshot",
    "Sparsify",
    "StableFdg",
    "Stage",
    "StalenessWeights",
    "Superquantile",
    "Sync",
    "TensorBoard",
    "Tiers",
    "TrainingError",
    "TrimmedMean",
    "Updates",
    "Upload",
    "WPred",
    "Workspace",
    "build_model",
    "compare",
    "dump_state",
    "evaluate",
    "leave_one_domain_out",
    "load_clients",
    "load_state",
    "model_for",
    "predict",
    "preset",
    "simulate",
    "simulate_clusters",
    "split_clients",
    "storable",
    "superquantile",
    "token_loss",
]
