"""Nested tables of settings, before they are checked."""

from typing import Any

from fedweave.core.parts import LocalProgram, Rule, Schedule, ServerOptimizer, Upload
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
        result[key] = new
    return result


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
    """Another kind of part keeps the settings that both have, except the rate: one that suits SGD ruins Adam."""
    if not (key in FAMILIES and "kind" in old and "kind" in new):
        return old
    before, after = (FAMILIES[key].of_kind(table["kind"]) for table in (old, new))
    if before is after:
        return old
    shared = [(name, field.annotation) for name, field in after.model_fields.items() if name != "lr"]
    lost = {name for name, field in before.model_fields.items() if (name, field.annotation) not in shared}
    return {name: value for name, value in old.items() if name not in lost}
