"""What passes between the server and whatever trains its clients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fedweave.core.flat import Snapshot
from fedweave.core.stored import storable


@storable
@dataclass(slots=True)
class Answer:
    """What a client says before it trains."""

    number: int
    failure: str | None = None
    rows: int = 1
    loss: float = math.nan
    """Its mean loss at the starting weights, in evaluation mode, if a part needs that."""
    content: Tensor | None = None
    """What `LocalProgram.answer` returned."""


@storable
@dataclass(slots=True)
class Task:
    """One client's turn to train. It holds all that the turn depends on, so it can run anywhere, at any time."""

    number: int
    """Counts the run's dispatches."""
    client: int
    version: int
    """The server's steps before this dispatch. Drifting data is as of then."""
    start: Snapshot
    seed: int
    state: Any = None
    """What the local program returned on this client's last turn."""
    delay: int = 0
    """The steps for which the schedule holds the update back."""
    staleness: int = 0
    """The server's steps between dispatch and arrival, once it has arrived."""
    answer: Answer | None = None
    brief: Tensor | None = None
    """What the local program's server side sends along with the model."""
    factor: float | None = None
    """What the screens multiply its weight by, once they have heard the cohort. At zero, it does not train."""


@storable
@dataclass(slots=True)
class Report:
    """All of a finished task but the update itself."""

    number: int
    failure: str | None = None
    """Why there is no usable update."""
    rows: int = 1
    """The client's training rows."""
    loss: float = 0.0
    """The mean loss over the rows trained on."""
    steps: int = 0
    effective_steps: float = 0.0
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    """The final values of the float buffers that training changed."""
    state: Any = None
    extra: Tensor | None = None
    """What the local program uploads beside the update."""
    validation: tuple[float, float] = (math.nan, math.nan)
    """The loss on the client's held-out rows, before and after training."""


@dataclass(slots=True)
class Delivery:
    """Finished tasks, from one client or from many."""

    reports: Sequence[Report]
    values: Tensor
    """One update per report; or, where no part needs rows, their sum with `Pipeline.summing_weight`."""
