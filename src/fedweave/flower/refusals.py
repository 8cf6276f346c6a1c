"""Which methods can drive a ClientApp that knows nothing of them."""

from fedweave.core.parts import Need, Rule, Stage
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.method import Method
from fedweave.methods.presets import name_of
from fedweave.methods.schedules.concurrent import Concurrent
from fedweave.methods.schedules.sync import Sync
from fedweave.methods.stages.nova import FedNova

_ADVICE = "Choose a method that works on the server alone, such as craft or fedbuff, or use fedweave deploy"


def check_server_side(method: Method, fraction_train: float) -> None:
    """Raises a `ValueError` for any part or setting that would have no effect."""
    if cause := _work_on_clients(method):
        raise ValueError(f"{name_of(method)} cannot drive an unmodified ClientApp: {cause}. {_ADVICE}")
    schedule = method.schedule
    if isinstance(schedule, Concurrent):
        if not fraction_train:
            raise ValueError(f"with fraction_train=0 nobody trains, so the schedule {schedule.title} never steps")
        if schedule.concurrency and fraction_train != 1:
            raise ValueError("fraction_train and the schedule's concurrency both say how many nodes train; give one")
    elif type(schedule) is not Sync:
        raise ValueError(
            f"the schedule {schedule.title} needs all clients and their speeds in advance, and Flower's nodes come "
            "and go; use the schedule sync, buffered or async"
        )
    elif schedule.model_fields_set and schedule != Sync():
        raise ValueError(
            "Flower samples each round's nodes, so give fraction_train in place of the schedule's settings"
        )


def _work_on_clients(method: Method) -> str | None:
    local, usual = method.local, LocalSgd()
    if method.privacy:
        return "privacy needs clients to clip and hide their updates"
    if type(local) is not LocalSgd:
        return f"the local program {local.title} runs on the clients"
    if changed := [name for name, value in local if value != getattr(usual, name)]:
        return f"the app does its own training, so local.{changed[0]} would have no effect"
    if method.upload:
        return f"the upload {method.upload.title} runs on the clients"
    parts: list[Stage | Rule] = [*method.stages, method.rule]
    return next(filter(None, map(_asked_by, parts)), None)


def _asked_by(part: Stage | Rule) -> str | None:
    if Need.LOSSES in part.needs:
        return f"{part.title} asks each client for its loss before it trains"
    if Need.REPLAY in part.needs:
        return f"{part.title} replays the clients' training, whose code the server does not have"
    if isinstance(part, Stage) and part.held_out:
        return f"{part.title} needs each client's loss on held-out rows, before and after it trains"
    if isinstance(part, FedNova):
        return f"{part.title} needs each client's number of local steps"
    return None
