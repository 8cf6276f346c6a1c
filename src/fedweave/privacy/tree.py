"""Tree noise, after DP-FTRL: Kairouz et al., arXiv 2103.00039."""

from dataclasses import dataclass, field

import numpy as np

from fedweave.core.stored import storable


@storable
@dataclass
class Tree:
    """Each aligned block of 2^l flushes owns one draw. It is secret: whoever has it can take the noise back out."""

    flushes: int = 0
    blocks: list[np.ndarray] = field(default_factory=list)
    """The draws of the blocks in the binary expansion of `flushes`, longest block first."""

    def step(self, draw: np.ndarray) -> np.ndarray:
        """What the next flush adds, so that the noise of all so far is that of their few blocks."""
        self.flushes += 1
        change = draw.copy()
        for _ in range((self.flushes & -self.flushes).bit_length() - 1):
            change -= self.blocks.pop()
        self.blocks.append(draw)
        return change
