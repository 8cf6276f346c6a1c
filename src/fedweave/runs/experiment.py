"""An experiment: everything that decides a run's result."""

from typing import Any

from pydantic import Field, field_validator

from fedweave.core.settings import Part
from fedweave.data.drift import Drift
from fedweave.data.partitions import Dirichlet, Partition
from fedweave.data.sources import DataSettings
from fedweave.methods.method import Method
from fedweave.methods.presets import DEFAULT_PRESET, preset
from fedweave.methods.sparsify import Sparsify
from fedweave.models.architecture import Architecture
from fedweave.models.catalogue import MODELS
from fedweave.runs.tables import Table, differences, flattened, merged
from fedweave.runtimes.settings import RunSettings

_DEFAULT_MODEL = "mlp"


class PresetMethod(Method):
    """A preset, with any of its settings changed."""

    preset: str = Field(default=DEFAULT_PRESET, description="The method to start from.")

    @field_validator("preset")
    @classmethod
    def _known(cls, name: str) -> str:
        preset(name)
        return name.lower()

    def changes(self) -> Table:
        """The settings that differ from the preset's, by dotted key."""
        original = PresetMethod.model_validate(_filled({"preset": self.preset}))
        changed = differences(self.table(), original.table())
        if type(self.schedule) is not type(original.schedule):
            changed["schedule"] = self.schedule.table()
        if "stages" in changed:
            kinds = [stage.kind for stage in self.stages]
            del changed["stages"]
            if kinds != [stage.kind for stage in original.stages]:
                changed["stages"] = f"[{', '.join(kinds)}]"
            changed |= {f"stages.{stage.kind}": stage.model_dump(exclude_defaults=True) for stage in self.stages}
        return flattened(changed)

    def table(self) -> Table:
        return {"preset": self.preset} | super().table() | {"server": self.pipeline().server.table()}


class Experiment(RunSettings):
    """The top level of an experiment file."""

    data: DataSettings = Field(default_factory=DataSettings)
    partition: Partition | None = None
    drift: Drift | None = None
    model: Architecture = Field(default_factory=MODELS[_DEFAULT_MODEL])
    method: PresetMethod = Field(default_factory=lambda: PresetMethod(**_filled({})))

    @field_validator("method", mode="before")
    @classmethod
    def _from_preset(cls, value: Any) -> Any:
        return _filled(value) if isinstance(value, dict) else value


def with_kinds(table: Table) -> Table:
    """The same settings, with the default kind written into each part's table that names none."""
    table = _kinds_added(table, {"partition": Dirichlet.kind, "model": _DEFAULT_MODEL})
    if isinstance(method := table.get("method"), dict):
        parts = vars(_preset_of(method).pipeline())
        kinds = {key: part.kind for key, part in parts.items() if isinstance(part, Part)}
        table["method"] = _kinds_added(method, {"upload": Sparsify.kind} | kinds)
    return table


def _kinds_added(table: Table, kinds: dict[str, str]) -> Table:
    unnamed = (key for key in kinds if isinstance(table.get(key), dict))
    return table | {key: {"kind": kinds[key]} | table[key] for key in unnamed}


def _preset_of(method: Table) -> Method:
    return preset(str(method.get("preset", DEFAULT_PRESET)))


def _filled(changes: Table) -> Table:
    """The preset's settings with `changes` applied. A preset that names no server optimizer leaves it to the rule."""
    method = _preset_of(changes)
    # Another kind of schedule has defaults of its own, which the preset's defaults must not replace.
    schedule = {"kind": method.schedule.kind} | method.schedule.model_dump(exclude_defaults=True)
    base = method.table() | {"schedule": schedule}
    if "server" in changes and "server" not in base:
        others = merged(base, changes) | {"server": None}
        base["server"] = PresetMethod.model_validate(others).pipeline().server.table()
    return merged(base, changes)
