"""Published methods, by name."""

from typing import NamedTuple

from fedweave.core.errors import unknown
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.method import Method
from fedweave.methods.optimizers import ServerAdagrad, ServerAdam, ServerSgd, ServerYogi
from fedweave.methods.rules.craft import Craft
from fedweave.methods.schedules.buffered import Buffered
from fedweave.methods.schedules.mixing import Async
from fedweave.methods.schedules.tiers import Tiers
from fedweave.methods.stages.first_order import FirstOrder, WPred
from fedweave.methods.stages.inversion.stage import Inversion
from fedweave.methods.stages.nova import FedNova


class Preset(NamedTuple):
    about: str
    method: Method


DEFAULT_PRESET = "craft"

PRESETS = {
    "fedavg": Preset("The size-weighted mean", Method()),
    "fedavgm": Preset("The mean, with server momentum", Method(server=ServerSgd(momentum=0.9))),
    "fedadam": Preset("The mean, with Adam on the server", Method(server=ServerAdam())),
    "fedadagrad": Preset("The mean, with Adagrad on the server", Method(server=ServerAdagrad())),
    "fedyogi": Preset("The mean, with Yogi on the server", Method(server=ServerYogi())),
    "fedprox": Preset("Clients are pulled toward the global model", Method(local=LocalSgd(proximal=0.01))),
    "fednova": Preset("Updates are normalised by their local steps", Method(stages=(FedNova(),))),
    "craft": Preset("A step that makes progress for every client", Method(rule=Craft())),
    "craft-paper": Preset("CRAFT as published", Method(rule=Craft(constraints="equality", step="unit"))),
    "fedbuff": Preset("Nobody waits: a step for every few updates", Method(schedule=Buffered())),
    "fedasync": Preset("Every model is mixed in as it arrives", Method(schedule=Async())),
    "fedat": Preset("Tiers of like speed, each with its own rounds", Method(schedule=Tiers())),
    "first-order": Preset("FedBuff, with late updates corrected", Method(schedule=Buffered(), stages=(FirstOrder(),))),
    "wpred": Preset("FedBuff, with predicted models for slow clients", Method(schedule=Buffered(), stages=(WPred(),))),
    "inversion": Preset(
        "FedBuff, with late updates redone on data fitted to them", Method(schedule=Buffered(), stages=(Inversion(),))
    ),
}


def preset(name: str) -> Method:
    """The method that a preset's name stands for."""
    if name.lower() not in PRESETS:
        raise unknown("method", name, PRESETS)
    return PRESETS[name.lower()].method
