"""FedSR: Nguyen et al., A Simple and Effective Domain Generalization Method for Federated Learning."""

import math
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedweave.core.workspace import Workspace
from fedweave.methods.local.anatomy import classifier_of, require_labels
from fedweave.methods.local.sgd import LocalSgd

_TEST_DRAWS = 20
_LEAST_DEVIATION = 1e-12  # softplus can round to zero, whose logarithm would end the client's turn


class FedSr(LocalSgd):
    """The classifier sees a noisy representation, which is kept short and near a Gaussian for its class."""

    kind = "fedsr"
    dimensions: int = Field(default=512, ge=1, le=32_768, description="Of the representation.")
    length_penalty: float = Field(default=0.01, ge=0, description="Multiplies the representation's length.")
    class_penalty: float = Field(default=5e-4, ge=0, description="Multiplies its divergence from its class's Gaussian.")
    classifier: str | None = Field(default=None, description="The `Linear` to replace. Default: the last to run.")

    def fitted(self, model: nn.Module, x: Tensor, y: Tensor) -> Self:
        classifier = classifier_of(model, x, self.classifier, self.kind)
        require_labels(model, x, y, classifier, self.kind)
        return self.model_copy(update={"classifier": classifier})

    def prepare(self, model: nn.Module, x: Tensor) -> nn.Module:
        name = classifier_of(model, x, self.classifier, self.kind)
        old = model.get_submodule(name)
        assert isinstance(old, nn.Linear)
        head = NoisyHead(old.in_features, self.dimensions, old.out_features).to(old.weight.dtype).train(model.training)
        if name:
            model.set_submodule(name, head)
        return model if name else head

    def objective(self, work: Workspace, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        loss, head = work.loss(model(x), y), model.get_submodule(self.classifier or "")
        assert isinstance(head, NoisyHead)
        length, divergence = head.penalties(y)
        return loss + self.length_penalty * length + self.class_penalty * divergence


class NoisyHead(nn.Module):
    """In evaluation it averages the probabilities of a few fixed draws, so that predictions repeat."""

    draws: Tensor

    def __init__(self, features: int, dimensions: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.classifier = nn.Linear(features, 2 * dimensions), nn.Linear(dimensions, classes)
        self.class_means = nn.Parameter(torch.zeros(classes, dimensions))
        self.class_deviations = nn.Parameter(torch.ones(classes, dimensions))
        """Before softplus."""
        self.log_scale = nn.Parameter(torch.zeros(()))
        draws = torch.randn(_TEST_DRAWS, 1, dimensions, generator=torch.Generator().manual_seed(0))
        self.register_buffer("draws", draws, persistent=False)
        self._last: tuple[Tensor, ...] = ()

    def forward(self, features: Tensor) -> Tensor:
        mean, raw = self.encoder(features).chunk(2, -1)
        deviation = F.softplus(raw) + _LEAST_DEVIATION
        if not self.training:
            return self.classifier(mean + deviation * self.draws).log_softmax(-1).logsumexp(0) - math.log(_TEST_DRAWS)
        drawn = mean + deviation * torch.randn_like(mean)
        self._last = mean, deviation, drawn
        return self.classifier(drawn)

    def penalties(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The last batch's mean length, and its mean divergence from the classes' Gaussians."""
        labelled = (labels >= 0) & (labels < len(self.class_means))  # a loss may ignore the others
        (mean, deviation, drawn), self._last = (each[labelled] for each in self._last), ()
        scale, labels = self.log_scale.exp(), labels[labelled]
        theirs = F.softplus(self.class_deviations)[labels]
        ratio, distance = scale * deviation / theirs, (scale * mean - self.class_means[labels]) / theirs
        divergence = (ratio.square() + distance.square() - 1) / 2 - ratio.log()
        return drawn.norm(dim=1).mean(), divergence.sum(1).mean()
