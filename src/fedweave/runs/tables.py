"""Nested tables of settings, before they are checked."""

from typing import Any

Table = dict[str, Any]


def merged(base: Table, changes: Table) -> Table:
    """`changes` laid over `base`. A part of another kind starts afresh, since a rate for one may ruin the other."""
    result = dict(base)
    for key, new in changes.items():
        old = result.get(key)
        if isinstance(old, str) and isinstance(new, dict):
            old = {"kind": old}
        if isinstance(old, dict) and isinstance(new, str):
            new = {"kind": new}
        if isinstance(old, dict) and isinstance(new, dict) and not _other_kind(new, old):
            new = merged(old, new)
        result[key] = new
    return result


def differences(table: Table, base: Table) -> Table:
    """The least that, laid over `base`, gives `table`."""
    found = {}
    for key, new in table.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(new, dict) and not _other_kind(new, old):
            if inner := differences(new, old):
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


def with_kind(value: Any, default: str) -> Any:
    return {"kind": default} | value if isinstance(value, dict) else value


def _other_kind(new: Table, old: Table) -> bool:
    return "kind" in new and "kind" in old and str(new["kind"]).lower() != str(old["kind"]).lower()
