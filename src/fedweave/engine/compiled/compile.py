"""Deciding whether a job can take the compiled path, by compiling it and checking it against autograd."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedweave.core.flat import FlatView, copy_model
from fedweave.core.randomness import borrowed_globals
from fedweave.engine.compiled.assembly import Region
from fedweave.engine.compiled.builder import Unsupported, require
from fedweave.engine.compiled.layers.elementwise import DROPOUTS
from fedweave.engine.compiled.plan import Plan
from fedweave.engine.compiled.tape import Arena, Tape
from fedweave.engine.compiled.trace import trace
from fedweave.engine.compiled.worker import Plans
from fedweave.engine.job import Job

_OUTPUT_TOLERANCE = 1e-3
# Rounding tips a few of a deep network's ReLUs the other way, and each moves a layer's gradient by up to 1%.
_GRADIENT_TOLERANCE = 0.03
_TRIES = 3


def compile_job(job: Job) -> Plans:
    """Raises `Unsupported`, with the reason, where the job must take the general path."""
    with borrowed_globals():
        _, x, _ = job.train.two_rows()
    require(not isinstance(x, dict), "its inputs are a dictionary")
    require(all(each.in_memory for each in job.populations.values()), "the data is a Dataset that computes its rows")
    require(all(tensor.dtype == torch.float32 for tensor in (x, *job.model.parameters())), "it is not all float32")
    require(not job.draws_from_globals, "the loss or the augmentation draws from a global random generator")
    local = job.pipeline.local
    runs_model = local.runs_model or any(map(local.defines, ("objective", "answer")))
    require(not runs_model, f"the local program {local.title} runs the model itself")
    require(not any(job.gradient_hooks), "its parameters have hooks")
    scripted = (isinstance(part, torch.jit.ScriptModule) or hasattr(part, "_orig_mod") for part in job.model.modules())
    require(not any(scripted), "it is TorchScript, or has been through torch.compile")
    model, shape = copy_model(job.model, share_frozen=True), tuple(x.shape[1:])
    train = compile_model(model, job.view, shape, training=True)
    return Plans(train, compile_model(model, job.view, shape, training=False) if job.scores else None)


def compile_model(model: nn.Module, view: FlatView, shape: tuple[int, ...], training: bool) -> Plan:
    """A checked plan for rows of `shape`. It overwrites the model's trainable parameters."""
    with borrowed_globals():
        try:
            plan = Plan(trace(model, shape, training), model, view, training)
            for _ in range(_TRIES):
                output_error, gradient_error = errors_against_autograd(plan, model, view, shape)
                if output_error <= _OUTPUT_TOLERANCE and gradient_error <= _GRADIENT_TOLERANCE:
                    return plan
        except Unsupported:
            raise
        except Exception as error:  # a call in a form that its layer does not take, or a model that resists tracing
            raise Unsupported(f"it could not be compiled ({type(error).__name__}: {error})") from error
    raise Unsupported("the kernels' result differs from autograd's")


def errors_against_autograd(
    plan: Plan, model: nn.Module, view: FlatView, shape: tuple[int, ...]
) -> tuple[float, float]:
    """The relative error of the output, and of the worst parameter's gradient, on one random batch."""
    rows, tape, arena = min(plan.capacity, 3), Tape(), Arena(plan)
    weights = (perturbed := view.read(model)).weights
    weights += 0.01 * torch.randn_like(weights)  # a layer that starts at zero would hide all before it
    view.write(perturbed, model)
    x, order, found = torch.randn(rows, *shape, dtype=torch.float32), np.arange(rows), torch.zeros_like(weights)
    memory = arena.address, weights.data_ptr(), found.data_ptr(), x.data_ptr()

    def found_in(region: Region, index: np.ndarray | tuple[int, ...]) -> Tensor:
        return torch.from_numpy(arena.rows(region, rows, index))

    tape.eager = True
    tape.add(plan.prepare, *memory)
    tape.add(plan.forward, *memory, order=order.ctypes.data, rows=rows)
    with torch.enable_grad(), _SameDropout(found_in(mask.buffer.values, mask.index) for mask in plan.masks):
        output = model(x.clone())
    output_error = _error(found_in(plan.output.values, plan.output_shape), output.detach(), 0.0)
    if not plan.output.learns:
        return output_error, 0.0
    step = found_in(plan.output_step, plan.output_shape).normal_()
    with torch.enable_grad():
        objective = (output * step).sum()  # passing `step` as the output's gradient would import SymPy
    expected = torch.autograd.grad(objective, view.parameters(model), materialize_grads=True)
    tape.add(plan.backward, *memory, rows=rows)
    tape.add(plan.finish, *memory)
    # Some gradients are pure rounding, such as that of a bias before a normalisation.
    floor = 1e-2 * max(float(gradient.norm()) for gradient in expected)
    return output_error, float(np.max([_error(*pair, floor) for pair in zip(view.split(found), expected, strict=True)]))


def _error(found: Tensor, expected: Tensor, floor: float) -> float:
    return float(found.dist(expected)) / max(float(expected.norm()), floor, 1e-30)


class _SameDropout(TorchFunctionMode):
    """Makes torch use the masks that the kernels drew."""

    def __init__(self, masks: Iterable[Tensor]) -> None:
        super().__init__()
        self._masks = iter(list(masks))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in DROPOUTS and kwargs["training"] and kwargs["p"]:
            return (Tensor.mul_ if kwargs["inplace"] else Tensor.mul)(args[0], next(self._masks))
        return func(*args, **kwargs)
