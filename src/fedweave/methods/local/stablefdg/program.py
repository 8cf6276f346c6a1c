"""StableFDG's local program."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from fedweave.core.local import Shared
from fedweave.core.messages import Task
from fedweave.core.randomness import generator
from fedweave.core.workspace import Workspace
from fedweave.methods.local.anatomy import Layer, classifier_of, layers_of, require_labels, require_modules
from fedweave.methods.local.sgd import LocalSgd
from fedweave.methods.local.stablefdg import styles
from fedweave.methods.local.stablefdg.attention import Attentive, partners_of

_STAGES = 3


class StableFdg(LocalSgd):
    """Clients train on each other's styles and on styles beyond their own, and attend to what a class has in common."""

    kind = "stablefdg"
    chance: float = Field(
        default=0.5, ge=0, le=1, description="Of shifting a batch, and of exploring after each stage."
    )
    reach: float = Field(default=3.0, ge=0, description="How far copies' styles are pushed from the batch's mean.")
    stages: tuple[str, ...] | None = Field(
        default=None,
        min_length=1,
        description="The modules whose outputs are restyled. Default: `layer1` to `layer3`, or the first three layers.",
    )

    def fitted(self, model: nn.Module, x: Tensor, y: Tensor) -> Self:
        classifier, layers = classifier_of(model, x, None, self.kind), layers_of(model, x)
        require_labels(model, x, y, classifier, self.kind)
        before = layers[: [layer.name for layer in layers].index(classifier) + 1]
        chosen = require_modules(model, self.stages or _usual_stages(before))
        stages = tuple(layer.name for layer in layers if layer.name in chosen and layer.shape)
        if unfit := sorted(set(chosen) - set(stages)):
            raise ValueError(f"stablefdg cannot restyle {unfit[0]!r}: it must run once, and return the batch's rows")
        if not stages:
            warnings.warn(
                "the model has no hidden layer with the batch first, so stablefdg restyles none", stacklevel=2
            )
        return self.model_copy(update={"stages": stages})

    def prepare(self, model: nn.Module, x: Tensor) -> nn.Module:
        """A model with no convolution has no positions to attend to, and stays as it is."""
        layers, classifier = layers_of(model, x), classifier_of(model, x, None, self.kind)
        before = layers[: [layer.name for layer in layers].index(classifier)]
        maps = [layer for layer in before if len(layer.shape) > 1]
        if not any(isinstance(layer.module, _ConvNd) for layer in maps):
            return model
        name, _, (channels, *_) = next((layer for layer in reversed(maps) if max(layer.shape[1:]) > 1), maps[-1])
        attentive = Attentive(model, name, channels, classifier, layers[-1].shape[0])
        for added in (attentive.queries, attentive.keys, attentive.attended):
            added.to(next(model.get_submodule(classifier).parameters()).dtype)
        return attentive.train(model.training)

    @torch.no_grad()
    def answer(self, work: Workspace, model: nn.Module) -> Tensor | None:
        """A summary of the client's styles after the first stage."""
        if not self.stages:
            return None
        found: list[Tensor] = []
        with self._stages(model)[0].register_forward_hook(lambda _, __, output: found.append(styles.style_of(output))):
            for batch in self.batches(work, epochs=1):
                model(work.take(batch)[0])
        return styles.summary_of(torch.cat(found))

    def gather(self, shared: Shared, state: Any) -> dict[int, Tensor]:
        return shared.without_wild()

    def brief(self, task: Task, state: Mapping[int, Tensor] | None) -> Tensor | None:
        state = state or {}
        others = [client for client in state if client != task.client]
        return state[others[generator(task.seed, "style").integers(len(others))]] if others else None

    def objective(self, work: Workspace, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        random, stages, rows = work.random(f"styles {work.steps}"), self._stages(model), len(y)
        shifts, *explores = (random.random(1 + len(stages)) < self.chance).tolist()
        if any(explores):  # the copies join at the input, so that the model may branch, or read its batch's size
            copies = styles.balancing(y, random)
            everyone = torch.cat([torch.arange(rows), copies])
            x, y = x[everyone], y[everyone]

        def restyle(at: int, _: nn.Module, __: Any, features: Tensor) -> Tensor:
            if not at and shifts and work.brief is not None:
                old = styles.style_of(features)
                new = styles.shifted(old[:rows], work.brief, random)
                features = styles.restyled(features, old, new[everyone] if any(explores) else new)
            if not explores[at]:
                return features
            old = styles.style_of(features)
            new = old if any(explores[:at]) else styles.explored(old, rows, self.reach)
            return styles.restyled(features, old, styles.mixed(new, random))

        with ExitStack() as hooks:
            for at, stage in enumerate(stages):
                hooks.enter_context(stage.register_forward_hook(partial(restyle, at)))
            return work.loss(model(x, partners_of(y, random)) if isinstance(model, Attentive) else model(x), y)

    def _stages(self, model: nn.Module) -> list[nn.Module]:
        users = model.model if isinstance(model, Attentive) else model
        return [users.get_submodule(name) for name in self.stages or ()]


def _usual_stages(layers: list[Layer]) -> list[str]:
    """A layer with weights begins a stage, which ends with the last module after it that keeps its number of axes."""
    named = [f"layer{number}" for number in range(1, _STAGES + 1)]
    if stages := [layer.name for layer in layers if layer.name.rpartition(".")[2] in named]:
        return stages
    leaves = [layer for layer in layers if not list(layer.module.children())]
    starts = [at for at, layer in enumerate(leaves) if isinstance(layer.module, _ConvNd | nn.Linear)]
    spans = [leaves[first:last] for first, last in pairwise(starts)]
    spans = [span for span in spans if isinstance(span[0].module, _ConvNd)] or spans
    return [[each for each in span if len(each.shape) == len(span[0].shape)][-1].name for span in spans[:_STAGES]]
