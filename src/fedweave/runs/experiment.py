"""An experiment: everything that decides a run's result."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, field_validator

from fedweave.data.partitions import Dirichlet, Partition
from fedweave.data.sources import DataSettings
from fedweave.methods.method import Method
from fedweave.methods.presets import DEFAULT_PRESET, preset
from fedweave.models.architecture import Architecture
from fedweave.models.catalogue import MODELS
from fedweave.runs.tables import Table, differences, flattened, merged, with_kind
from fedweave.runtimes.simulator import RunSettings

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
        return flattened(differences(self.table(), original.table()))

    def table(self) -> Table:
        return {"preset": self.preset} | super().table() | {"server": self.pipeline().server.table()}


class Experiment(RunSettings):
    """The top level of an experiment file."""

    data: DataSettings = Field(default_factory=DataSettings)
    partition: Partition | None = None
    model: Architecture = Field(default_factory=MODELS[_DEFAULT_MODEL])
    method: PresetMethod = Field(default=DEFAULT_PRESET, validate_default=True)

    @field_validator("partition", mode="before")
    @classmethod
    def _default_partition(cls, value: Any) -> Any:
        return with_kind(value, Dirichlet.kind)

    @field_validator("model", mode="before")
    @classmethod
    def _default_model(cls, value: Any) -> Any:
        return with_kind(value, _DEFAULT_MODEL)

    @field_validator("method", mode="before")
    @classmethod
    def _from_preset(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"preset": value}
        return _filled(dict(value)) if isinstance(value, Mapping) else value


def _filled(changes: Table) -> Table:
    """The preset's settings with `changes` applied. A preset that names no server optimizer leaves it to the rule."""
    table = merged(preset(str(changes.get("preset", DEFAULT_PRESET))).table(), changes)
    if isinstance(server := table.get("server"), dict) and "kind" not in server:
        others = PresetMethod.model_validate(table | {"server": None})
        table["server"] = merged(others.pipeline().server.table(), server)
    return table
