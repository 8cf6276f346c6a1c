"""Any code as a local program."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator
from torch import nn

from fedweave.core.loading import anchored, load
from fedweave.core.local import LocalProgram
from fedweave.core.workspace import Workspace


class LocalFunction(LocalProgram):
    """Your own function trains the model, in any way that it likes."""

    kind, reads_values, runs_model = "function", True, True
    function: Callable[[nn.Module, Workspace], Any] | str = Field(
        description="Of `(model, work)`; in a file, `file.py:function`. It changes the model, or returns new weights."
    )

    @field_validator("function")
    @classmethod
    def _found(cls, function: Any) -> Any:
        if isinstance(function, str) and not callable(load(function := anchored(function, Path()))):
            raise ValueError(f"{function} is no function")
        return function

    def __call__(self, work: Workspace, state: Any) -> Any:
        function = load(self.function) if isinstance(self.function, str) else self.function
        with work.module() as model:
            trained = function(model, work)
            if not isinstance(trained, nn.Module | Mapping | None):
                raise ValueError(
                    f"the function must return a model, its state_dict or None, not {type(trained).__name__}"
                )
            if trained is not None and trained is not model:
                model.load_state_dict(trained.state_dict() if isinstance(trained, nn.Module) else trained)
        return state
