"""Nested tables of settings, before they are checked."""

from typing import Any

from pydantic.fields import FieldInfo

from fedweave.core.local import LocalProgram, Upload
from fedweave.core.parts import Rule, ServerOptimizer, Stage
from fedweave.core.schedule import Schedule
from fedweave.core.settings import Part
from fedweave.data.partitions import Partition
from fedweave.models.architecture import Architecture

Table = dict[str, Any]

FAMILIES: dict[str, type[Part]] = {
    "partition": Partition,
    "model": Architecture,
    "schedule": Schedule,
    "local": LocalProgram,
    "upload": Upload,
    "rule": Rule,
    "server": ServerOptimizer,
}


def merged(base: Table, changes: Table) -> Table:
    """`changes` laid over `base`."""
    result = dict(base)
    for key, new in changes.items():
        old = result.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            new = merged(_carried(key, old, new), new)
        elif key == "stages" and isinstance(old, list) and isinstance(new, dict):
            new = _changed_by_kind(old, new)
        result[key] = new
    return result


def _changed_by_kind(stages: list[Any], changes: Table) -> list[Any]:
    """`{"inversion": {"rows": 4}}` changes that stage, or adds it at the end. A user's goes by its class."""
    tables = [{"kind": stage} if isinstance(stage, str) else stage for stage in stages]
    for name, settings in changes.items():
        if name.isdigit() or not isinstance(settings, dict):
            raise ValueError(
                f"method.stages.{name}: list the stages, as in method.stages=[clip], or name a setting by its stage's "
                "kind, as in method.stages.clip.norm=2"
            )
        kinds = [Stage.of_kind(each["kind"]) if isinstance(each, dict) and "kind" in each else Stage for each in tables]
        kind = next((each for each in kinds if each.__name__.lower() == name), None) or Stage.of_kind(name)
        at = kinds.index(kind) if kind in kinds else len(tables)
        tables[at : at + 1] = [merged(tables[at] if at < len(tables) else {"kind": kind.kind}, settings)]
    return tables


def differences(table: Table, base: Table) -> Table:
    """The least that, laid over `base`, gives `table`."""
    found = {}
    for key, new in table.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            if inner := differences(new, _carried(key, old, new)):
                found[key] = inner
        elif new != old:
            found[key] = new
    return found


def flattened(table: Table, prefix: str = "") -> Table:
    """The same values by dotted key."""
    flat: Table = {}
    for key, value in table.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _carried(key: str, old: Table, new: Table) -> Table:
    """Another kind of part keeps the settings that both have, and that mean the same in both."""
    if not (key in FAMILIES and "kind" in old and "kind" in new):
        return old
    before, after = (FAMILIES[key].of_kind(table["kind"]) for table in (old, new))
    if before is after:
        return old
    shared = [_meaning(*item) for item in after.model_fields.items()]
    lost = {name for name, field in before.model_fields.items() if _meaning(name, field) not in shared}
    return {name: value for name, value in old.items() if name not in lost}


def _meaning(name: str, field: FieldInfo) -> tuple[object, ...]:
    """A rate that suits SGD ruins Adam, and their defaults tell them apart."""
    return name, field.annotation, field.default if name in ("lr", "norm") else None
