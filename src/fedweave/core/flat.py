"""A model's trainable parameters as one vector."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fedweave.core.stored import storable

HOST = torch.device("cpu")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_JOINING_NORMS = (nn.GroupNorm, nn.LayerNorm)


@storable
@dataclass(frozen=True, eq=False)
class Snapshot:
    """One version of the global model. Its tensors are never written to, so tasks can share it."""

    weights: Tensor
    buffers: Mapping[str, Tensor] = field(default_factory=dict)

    def to(self, device: torch.device) -> Snapshot:
        """Itself, if it is there already."""
        if self.weights.device == device:
            return self
        return Snapshot(self.weights.to(device), {name: buffer.to(device) for name, buffer in self.buffers.items()})


class Slot(NamedTuple):
    """Where one parameter lies in the vector."""

    name: str
    shape: torch.Size
    span: slice


class FlatView:
    """The layout of a model's vector: trainable parameters only, tied ones once, layer after layer.

    The vector is float32, or float64 if any parameter is. A layer group is a module's own parameters; a
    GroupNorm or LayerNorm joins the convolution before it under the same parent.
    """

    def __init__(self, model: nn.Module) -> None:
        _check(model)
        self.slots: list[Slot] = []
        self.layers: dict[str, slice] = {}
        """The layer groups, each by the name of its first module."""
        self.size = 0
        for layer, members in _layer_groups(model).items():
            start = self.size
            for name, parameter in members:
                self.slots.append(Slot(name, parameter.shape, slice(self.size, self.size + parameter.numel())))
                self.size += parameter.numel()
            self.layers[layer or type(model).__name__] = slice(start, self.size)
        if not self.size:
            raise ValueError("the model has no trainable parameters")
        wide = any(parameter.dtype == torch.float64 for parameter in self.parameters(model))
        self.dtype = torch.float64 if wide else torch.float32
        saved = model.state_dict()
        self.buffer_names = [name for name, _ in model.named_buffers() if name in saved]

    def parameters(self, model: nn.Module) -> list[nn.Parameter]:
        named = dict(model.named_parameters())
        return [named[slot.name] for slot in self.slots]

    def buffers(self, model: nn.Module) -> dict[str, Tensor]:
        """Those in the model's saved state. Ask anew after it has run, since it may have replaced them."""
        named = dict(model.named_buffers(remove_duplicate=False)) if self.buffer_names else {}
        return {name: named[name].detach() for name in self.buffer_names}

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector` in the parameters' shapes."""
        return [vector[slot.span].view(slot.shape) for slot in self.slots]

    def spans(self, chosen: Sequence[bool]) -> list[slice]:
        """Where the chosen parameters lie, with neighbours joined."""
        spans: list[slice] = []
        for slot, is_chosen in zip(self.slots, chosen, strict=True):
            if is_chosen:
                start = spans.pop().start if spans and spans[-1].stop == slot.span.start else slot.span.start
                spans.append(slice(start, slot.span.stop))
        return spans

    def read(self, model: nn.Module) -> Snapshot:
        weights = torch.cat([parameter.detach().reshape(-1).to(self.dtype) for parameter in self.parameters(model)])
        return Snapshot(weights, {name: buffer.clone() for name, buffer in self.buffers(model).items()})

    @torch.no_grad()
    def write(self, snapshot: Snapshot, model: nn.Module) -> None:
        for parameter, values in zip(self.parameters(model), self.split(snapshot.weights), strict=True):
            parameter.copy_(values)
        self.write_buffers(snapshot, model)

    def write_buffers(self, snapshot: Snapshot, model: nn.Module) -> None:
        for name, buffer in self.buffers(model).items():
            buffer.copy_(snapshot.buffers[name])


def copy_model(model: nn.Module, *, share_frozen: bool = False) -> nn.Module:
    """A deep copy, which may use the original's frozen parameters instead of copying them."""
    # deepcopy refuses computed tensors, which weight_norm and cached activations leave on modules.
    held = tree_leaves([dict(vars(module)) for module in model.modules()])
    memo = {id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and not value.is_leaf}
    if share_frozen:
        memo |= {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    return copy.deepcopy(model, memo)


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be an instance of torch.nn.Module, not {model!r}")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name} has no shape yet; pass one batch through the model first")
        if parameter.device.type != "cpu":
            raise ValueError(f"parameter {name} is on {parameter.device}; pass model.cpu()")
        if parameter.is_complex():
            raise ValueError(f"parameter {name} is complex; store it as real numbers with torch.view_as_real")


def _layer_groups(model: nn.Module) -> dict[str, list[tuple[str, nn.Parameter]]]:
    own: dict[str, list[tuple[str, nn.Parameter]]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.numel():
            own.setdefault(name.rpartition(".")[0], []).append((name, parameter))
    groups: dict[str, list[tuple[str, nn.Parameter]]] = {}
    convolution_before: dict[str, str] = {}
    modules = dict(model.named_modules())
    for path, members in own.items():
        module, parent = modules[path], path.rpartition(".")[0]
        leader = convolution_before.pop(parent, path)
        groups.setdefault(leader if isinstance(module, _JOINING_NORMS) else path, []).extend(members)
        if isinstance(module, _CONVOLUTIONS):
            convolution_before[parent] = path
    return groups
