"""One time step of an LSTM or a GRU, for every row.

`given` is the input's part of the gates. `gates` is at first the last state's part, then the gates' values, and after
the backward pass the step of that part. The others have rows of `size`. `kept` is an
LSTM's cell, or the state's part of a GRU's candidate. `carried` is the step of what passes on without a product.
"""

from functools import cache

from fedweave.engine.kernels.activations import sigmoid, tanh
from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.lanes import load, shift, spread, store
from fedweave.engine.kernels.machine import Floats, Kernel, my_rows


@cache
def cell_kernels(lstm: bool) -> tuple[Kernel, Kernel]:
    """Before the first step, which has no `history`, all is zero."""

    def cell(
        rows: int,
        width: int,
        size: int,
        gates_size: int,
        given_size: int,
        history: int,
        gates: Floats,
        kept: Floats,
        state: Floats,
        given: Floats,
        share: int,
    ) -> None:
        for row in my_rows(share, rows):
            for j in range(0, width, LANES):
                at, live = row * size + j, width - j
                x, own = shift(given, row * given_size + j), shift(gates, row * gates_size + j)
                first = sigmoid(load(x, 0, live) + load(own, 0, live), 0.0, 0.0)[0]
                second = sigmoid(load(x, width, live) + load(own, width, live), 0.0, 0.0)[0]
                hidden = load(own, 2 * width, live)
                candidate = tanh(load(x, 2 * width, live) + (hidden if lstm else first * hidden), 0.0, 0.0)[0]
                before = load(kept if lstm else state, at - width, live) if history else spread(0)
                store(own, 0, live, first)
                store(own, width, live, second)
                store(own, 2 * width, live, candidate)
                if lstm:
                    last = sigmoid(load(x, 3 * width, live) + load(own, 3 * width, live), 0.0, 0.0)[0]
                    memory = second * before + first * candidate
                    store(own, 3 * width, live, last)
                    store(kept, at, live, memory)
                    store(state, at, live, last * tanh(memory, 0.0, 0.0)[0])
                else:
                    store(kept, at, live, hidden)
                    store(state, at, live, candidate + second * (before - candidate))

    def cell_back(
        rows: int,
        width: int,
        size: int,
        gates_size: int,
        given_size: int,
        history: int,
        gates: Floats,
        kept: Floats,
        state: Floats,
        given_step: Floats,
        state_step: Floats,
        carried: Floats,
        share: int,
    ) -> None:
        for row in my_rows(share, rows):
            for j in range(0, width, LANES):
                at, live = row * size + j, width - j
                x, own = shift(given_step, row * given_size + j), shift(gates, row * gates_size + j)
                first, second, candidate = load(own, 0, live), load(own, width, live), load(own, 2 * width, live)
                before = load(kept if lstm else state, at - width, live) if history else spread(0)
                step, passed = load(state_step, at, live), load(carried, at, live)
                if lstm:
                    last, (squashed, slope) = load(own, 3 * width, live), tanh(load(kept, at, live), 0.0, 0.0)
                    passed += step * last * slope
                    of_first, of_second = passed * candidate, passed * before
                    of_candidate = of_hidden = passed * first * (1 - candidate * candidate)
                    store(x, 3 * width, live, step * squashed * last * (1 - last))
                    store(own, 3 * width, live, step * squashed * last * (1 - last))
                else:
                    passed += step
                    of_candidate = passed * (1 - second) * (1 - candidate * candidate)
                    of_first, of_second = of_candidate * load(kept, at, live), passed * (before - candidate)
                    of_hidden = of_candidate * first
                if history:
                    store(carried, at - width, live, passed * second)
                for target, third in ((x, of_candidate), (own, of_hidden)):
                    store(target, 0, live, of_first * first * (1 - first))
                    store(target, width, live, of_second * second * (1 - second))
                    store(target, 2 * width, live, third)

    return Kernel(cell), Kernel(cell_back)
