"""Whether a late client seems to hold data that the others lack."""

from collections.abc import Container
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import functional as F

from fedweave.core.stored import storable


@storable
@dataclass
class Peers:
    """For each version with updates still to come, the count and summed directions of those that came."""

    by_version: dict[int, tuple[int, Tensor]] = field(default_factory=dict)

    def add(self, version: int, update: Tensor) -> None:
        if update.any():
            count, total = self.by_version.get(version, (0, 0))
            self.by_version[version] = count + 1, F.normalize(update, dim=0, eps=1e-30) + total

    def find_unusual(self, version: int, update: Tensor) -> bool:
        """Whether its mean cosine distance to the peers exceeds theirs to each other. Too few peers cannot tell."""
        count, total = self.by_version.get(version, (0, update))
        if count < 2:
            return True
        mean = total / count
        to_peers = 1 - float(mean @ F.normalize(update, dim=0, eps=1e-30))
        return to_peers > count * (1 - float(mean @ mean)) / (count - 1)

    def keep_only(self, versions: Container[int]) -> None:
        self.by_version = {version: peers for version, peers in self.by_version.items() if version in versions}
