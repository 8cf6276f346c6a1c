"""From a recorded graph to the programs that train or evaluate it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from fedweave.core.flat import FlatView
from fedweave.engine.compiled.assembly import Operand, Program, Region, constant, instruction, per_row
from fedweave.engine.compiled.builder import Buffer, Builder, Parameter, Value, plain, require
from fedweave.engine.compiled.layers.elementwise import relu
from fedweave.engine.compiled.layers.pooling import max_pool2d
from fedweave.engine.compiled.trace import Call, Graph, Node, Weight
from fedweave.engine.kernels.machine import Register
from fedweave.engine.kernels.softmax import cross_entropy

_MOST_ROWS = 64
_PASS_FLOATS = 1 << 19


class Plan:
    """The programs for one mode of one model. Workers share them, and each brings its own arena.

    A batch runs as `prepare`, then one or more passes of at most `capacity` rows, then `finish`.
    """

    def __init__(self, graph: Graph, model: nn.Module, view: FlatView, training: bool) -> None:
        graph, parameters = _pool_before_relu(graph), _parameters(model, view)
        one_row = Builder(1, training)
        _lower(one_row, graph, parameters)
        # A pass's activations should stay in cache, unless reading the weights once more costs more than that.
        self.capacity = min(max(max(_PASS_FLOATS, 2 * view.size) // one_row.row_size, 1), _MOST_ROWS)
        self._builder = builder = Builder(self.capacity, training)
        self.output, self.output_step, self.output_shape = _lower(builder, graph, parameters)
        self.arena_size, self.masks = builder.arena_size, builder.masks
        self.reached = [slot.name in builder.uses for slot in view.slots]
        self.reuses_weights = any(builder.uses[slot.name] > 1 for slot in view.slots)
        self.prepare, self.finish = Program(builder.prepare), Program(builder.finish)

    @cached_property
    def forward(self) -> Program:
        return Program(self._builder.forward)

    @cached_property
    def backward(self) -> Program:
        """Follows `forward`, once `output_step` is filled in."""
        return Program(self._builder.backward)

    @cached_property
    def classify(self) -> Program:
        """A whole pass with the cross-entropy loss."""
        loss = instruction(
            cross_entropy,
            step=self.output_step,
            logits=self.output.values,
            rows=per_row(),
            width=self.output.size,
            labels=Operand(Register.LABELS),
            order=Operand(Register.ORDER),
            factor=Operand(Register.SCALE),
            result=Operand(Register.RESULT),
            tallies=int(not self._builder.training),
            tally=Operand(Register.INTO),  # evaluation changes no vector
        )
        return Program([*self._builder.forward, loss, *self._builder.backward])


def _parameters(model: nn.Module, view: FlatView) -> dict[str, Parameter]:
    vectors = Region(Register.WEIGHTS, 0, view.size), Region(Register.INTO, 0, view.size)
    parameters = {
        slot.name: Parameter(
            tuple(slot.shape), *(vector.part(slot.span.start, slot.shape.numel()) for vector in vectors)
        )
        for slot in view.slots
    }
    frozen = ((name, values) for name, values in model.named_parameters() if name not in parameters)
    return parameters | {name: Parameter(tuple(v.shape), constant(v.detach().numpy()), None) for name, v in frozen}


def _inputs(call: Call) -> Iterator[int]:
    return (value.number for value in (*call.arguments, *call.named.values()) if isinstance(value, Node))


def _pool_before_relu(graph: Graph) -> Graph:
    """Max pooling and ReLU commute, and this order leaves the ReLU far fewer values."""
    calls = list(graph.calls)
    readers = np.bincount([1 + number for call in calls for number in _inputs(call)] + [1 + graph.output.number])
    for at, call in enumerate(graph.calls):
        [source, *_] = _inputs(call)
        if call.layer is max_pool2d and call.arguments and source >= 0 and readers[1 + source] == 1:
            before = calls[source]
            if before.layer is relu and before.arguments:
                calls[source] = call._replace(arguments=(before.arguments[0], *call.arguments[1:]))
                calls[at] = Call(relu, (Node(source),), {}, call.shape)
    return graph._replace(calls=calls)


def _lower(
    builder: Builder, graph: Graph, parameters: Mapping[str, Parameter]
) -> tuple[Buffer, Region, tuple[int, ...]]:
    """Write the graph's instructions. Returns the output, the region for its step, and its shape."""
    needed = {graph.output.number}
    for at in reversed(range(len(graph.calls))):
        needed.update(_inputs(graph.calls[at]) if at in needed else ())
    size = int(np.prod(graph.input_shape))
    values: dict[int, Value] = {-1: plain(Buffer(Region(Register.INPUTS, 0, size), size, False), graph.input_shape)}

    def resolve(argument: Any) -> Any:
        if isinstance(argument, Weight):
            builder.uses[argument.name] += 1
            return parameters[argument.name]
        return values[argument.number] if isinstance(argument, Node) else argument

    for at, call in enumerate(graph.calls):
        if at in needed:
            named = {key: resolve(value) for key, value in call.named.items()}
            values[at] = call.layer(builder, *map(resolve, call.arguments), **named)
            require(values[at].shape == call.shape, "a layer's output has an unexpected shape")
    result = values[graph.output.number]
    output = builder.arrange(result.buffer, result.index)
    require(output.learns or not builder.training, "its output depends on no trainable parameter")
    output.step = step = builder.buffer(output.size).values
    builder.write_backward()
    return output, step, result.shape
