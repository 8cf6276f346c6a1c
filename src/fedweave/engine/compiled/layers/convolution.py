"""2-D convolutions, as products over tables of offsets into an image stored channels last."""

from functools import cached_property
from typing import Any

import numpy as np
from torch.nn import functional as F

from fedweave.engine.compiled.assembly import Argument, Region, per_row, table
from fedweave.engine.compiled.builder import Builder, Parameter, Value, Winners, image
from fedweave.engine.compiled.layers.product import Axis, channelwise_product, column_spans, each_row, fixed, product
from fedweave.engine.compiled.layers.registry import lowers, pair
from fedweave.engine.kernels.ir import LANES
from fedweave.engine.kernels.moves import transpose_kernel
from fedweave.engine.kernels.products import tile_rows
from fedweave.engine.kernels.vectors import add_rows, clear
from fedweave.engine.kernels.winners import list_winners, patch_kernel

_SPARSE = 3  # pixels per pooling window, from which lists of the winners beat dense products


@lowers(F.conv2d)
def conv2d(
    builder: Builder,
    input: Value,
    weight: Parameter,
    bias: Parameter | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    kind = _Depthwise if weight.shape[:2] == (groups, 1) and groups > 1 else _Convolution
    return kind(builder, input, weight, bias, pair(stride), padding, pair(dilation), groups).result


class _Convolution:
    """A *tap* is one (row, column, channel) of the kernel; a *pixel* is where a patch starts in the padded image."""

    def __init__(
        self,
        builder: Builder,
        input: Value,
        weight: Parameter,
        bias: Parameter | None,
        stride: tuple[int, int],
        padding: Any,
        dilation: tuple[int, int],
        groups: int,
    ) -> None:
        filters, group_channels, *kernel = weight.shape
        self.builder, self.weight, self.bias, self.filters = builder, weight, builder.or_filled(bias, filters), filters
        spans = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
        margins = _margins(padding, spans)
        self.x = builder.channels_last(input, margins)
        sides = [side + sum(margin) for side, margin in zip(input.shape[1:], margins, strict=True)]
        places = np.arange(self.x.size).reshape(*sides, -1)
        self.pixels = places[: sides[0] - spans[0] : stride[0], : sides[1] - spans[1] : stride[1], 0]
        self.taps = places[: spans[0] + 1 : dilation[0], : spans[1] + 1 : dilation[1], :group_channels]
        self.group_filters = filters // groups
        self.groups = [(group * group_channels, group * self.group_filters) for group in range(groups)]
        self.out = builder.buffer(self.pixels.size * filters, self.x, weight, self.bias)
        self.result = image(self.out, filters, *self.pixels.shape)

        # Each weight is used at every pixel, so turning the weights to [tap, filter] once per batch is cheap.
        self.by_tap = builder.scratch(weight.values.size)
        self.tap_rows = np.arange(self.taps.size).reshape(self.taps.shape).transpose(2, 0, 1).ravel() * filters
        self.filter_rows = np.arange(filters) * self.taps.size
        with builder.writing(builder.prepare):
            self._transpose(self.by_tap, self.tap_rows, weight.values, self.filter_rows)
        self.x_pixels = each_row(builder, self.x.size, self.pixels)
        self.out_pixels = each_row(builder, self.out.size, np.arange(self.pixels.size) * filters)
        self._forward()
        builder.on_backward(self.out)(self._backward)
        self.out.step_winners = self._step_winners

    @cached_property
    def by_filter(self) -> Region:
        """The weights as [filter, tap]."""
        by_filter = self.builder.scratch(self.weight.values.size)
        with self.builder.writing(self.builder.prepare):
            self._transpose(by_filter, self.filter_rows, self.by_tap, np.sort(self.tap_rows))
        return by_filter

    @cached_property
    def runs(self) -> np.ndarray:
        """The taps, cut into unbroken runs of one length."""
        taps = self.taps.ravel()
        return taps.reshape(-1, np.gcd.reduce([*np.flatnonzero(np.diff(taps) != 1) + 1, len(taps)]))

    def _forward(self) -> None:
        fitting = range(LANES // self.filters if len(self.groups) == 1 else 1, 1, -1)
        if together := next((count for count in fitting if not self.pixels.shape[1] % count), None):
            return self._forward_side_by_side(together)
        for channel, first in self.groups:
            product(
                self.builder,
                (self.out.values.part(first), self.out_pixels),
                (self.x.values.part(channel), self.x_pixels, fixed(self.taps)),
                (self.by_tap.part(first), self.filters),
                self.group_filters,
                self.bias.values.part(first),
            )

    def _forward_side_by_side(self, together: int) -> None:
        """A few filters would leave most lanes idle, so neighbouring pixels share a vector, as one wider filter."""
        builder, width = self.builder, together * self.filters
        shifted = np.add.outer(self.pixels[0, :together], self.taps.transpose(2, 0, 1).ravel())
        taps, places = np.unique(shifted, return_inverse=True)
        weights, bias = builder.scratch(len(taps) * width), builder.scratch(width)
        with builder.writing(builder.prepare):
            for at, own in enumerate(places.reshape(shifted.shape)):
                first = at * self.filters
                self._transpose(weights.part(first), own * width, self.weight.values, self.filter_rows)
                self._transpose(bias.part(first), np.zeros(1, int), self.bias.values, np.arange(self.filters))
        x_pixels = each_row(builder, self.x.size, self.pixels[:, ::together])
        out_pixels = each_row(builder, self.out.size, np.arange(0, self.out.size, width))
        patches = self.x.values, x_pixels, fixed(taps)
        product(builder, (self.out.values, out_pixels), patches, (weights, width), width, bias)

    def _backward(self) -> None:
        step = self.builder.step(self.out)
        if self.x.learns:
            self._step_input(step)
        if self.weight.step:
            by_tap = self._batch_total()
            self._step_weight(step, by_tap)
            with self.builder.writing(self.builder.finish):
                self._transpose(self.weight.step, self.filter_rows, by_tap, self.tap_rows, adds=True)
        if self.bias.step:
            self.builder.run(add_rows, out=self.bias.step, width=self.filters, x=step, rows=per_row(self.pixels.size))

    def _step_input(self, step: Region) -> None:
        """Each pixel adds to its patch, one unbroken run of taps at a time."""
        builder, taps = self.builder, self.taps.size
        # Down the columns, neighbouring pixels' runs do not overlap, so their stores do not wait on each other.
        x_pixels = each_row(builder, self.x.size, self.pixels.T)
        out_pixels = each_row(builder, self.out.size, self.result.index[0].T)
        for channel, first in self.groups:
            for at, run in enumerate(self.runs):
                product(
                    builder,
                    (builder.step(self.x).part(channel + run[0]), x_pixels),
                    (step.part(first), out_pixels, fixed(np.arange(self.group_filters))),
                    (self.by_filter.part(first * taps + at * len(run)), taps),
                    len(run),
                )

    def _step_weight(self, step: Region, by_tap: Region) -> None:
        for channel, first in self.groups:
            product(
                self.builder,
                (by_tap.part(first), fixed(np.sort(self.tap_rows))),
                (self.x.values.part(channel), fixed(self.taps), self.x_pixels),
                (step.part(first), self.filters),
                self.group_filters,
            )

    def _step_winners(self, pool: Winners) -> bool:
        builder, windows = self.builder, len(pool.edges) - 1
        if len(self.groups) > 1 or pool.channels != self.filters or _SPARSE * windows > self.pixels.size:
            return False
        lists: dict[str, Argument] = {
            "rows": per_row(),
            "filters": self.filters,
            "windows": windows,
            "counts": builder.buffer(self.filters).values,
            "places": builder.buffer(self.filters * windows).values,
            "values": builder.buffer(self.filters * windows).values,
        }
        patches = table(self.pixels.ravel()[pool.pixels])
        builder.run(
            list_winners, edges=table(pool.edges), patches=patches, winners=pool.winners, step=pool.step, **lists
        )
        if self.x.learns:
            self._patches(lists, builder.step(self.x), self.by_filter, to_image=True)
        if self.weight.step:
            by_filter = self._batch_total()
            self._patches(lists, self.x.values, by_filter, to_image=False)
            with builder.writing(builder.finish):  # by then, `by_tap` is free
                self._transpose(self.by_tap, np.sort(self.tap_rows), by_filter, self.filter_rows)
                self._transpose(self.weight.step, self.filter_rows, self.by_tap, self.tap_rows, adds=True)
        if self.bias.step:
            builder.run(add_rows, out=self.bias.step, width=self.filters, x=pool.step, rows=per_row(windows))
        return True

    def _patches(self, lists: dict[str, Argument], image: Region, weights: Region, to_image: bool) -> None:
        count, run = self.runs.shape
        image = image.part(0, self.x_pixels.offsets.max() + self.taps.max() + 1)
        for column, width, vectors in column_spans(run):
            for first in range(0, count, tile_rows(vectors)):
                starts = self.runs[first : first + tile_rows(vectors), 0]
                self.builder.run(
                    patch_kernel(len(starts), vectors, width % LANES != 0, to_image),
                    image=image.part(column),
                    size=self.x.size,
                    runs=table(starts),
                    weights=weights.part(first * run + column),
                    taps=self.taps.size,
                    run=run,
                    width=width,
                    **lists,
                )

    def _batch_total(self) -> Region:
        """Room for the weights' step, which starts each batch at zero."""
        total = self.builder.scratch(self.weight.values.size)
        with self.builder.writing(self.builder.prepare):
            self.builder.run(clear, out=total, size=total.size)
        return total

    def _transpose(
        self, out: Region, out_rows: np.ndarray, source: Region, source_rows: np.ndarray, adds: bool = False
    ) -> None:
        height, width = len(source_rows), len(out_rows)
        self.builder.run(
            transpose_kernel(adds),
            out=out.part(0, out_rows.max() + height),
            out_rows=table(out_rows),
            source=source.part(0, source_rows.max() + width),
            source_rows=table(source_rows),
            height=height,
            width=width,
        )


class _Depthwise(_Convolution):
    """One filter per channel. A product for each group would fill a single lane, so all channels go together."""

    def _forward(self) -> None:
        weights = self.by_tap, _in_place(self.x_pixels), fixed(self.tap_rows)
        patches, out = (self.x.values, self.x_pixels, fixed(self.taps)), (self.out.values, self.out_pixels)
        channelwise_product(self.builder, out, patches, weights, self.filters, self.bias.values)

    def _step_input(self, step: Region) -> None:
        x_step, once = self.builder.step(self.x), fixed(np.zeros(1, int))
        for tap, row in zip(self.taps.ravel().tolist(), self.tap_rows.tolist(), strict=True):
            out, weights = (x_step.part(tap), self.x_pixels), (self.by_tap.part(row), _in_place(self.x_pixels), once)
            channelwise_product(self.builder, out, (step, self.out_pixels, once), weights, self.filters)

    def _step_weight(self, step: Region, by_tap: Region) -> None:
        taps = fixed(self.taps)
        patches, steps = (self.x.values, taps, self.x_pixels), (step, _in_place(taps), self.out_pixels)
        channelwise_product(self.builder, (by_tap, fixed(self.tap_rows)), patches, steps, self.filters)


def _in_place(axis: Axis) -> Axis:
    """As many offsets, all zero."""
    return Axis(np.zeros_like(axis.offsets), axis.used)


def _margins(padding: Any, spans: list[int]) -> tuple[tuple[int, int], ...]:
    if padding == "same":
        return tuple((span // 2, span - span // 2) for span in spans)
    return tuple((size, size) for size in pair(0 if padding == "valid" else padding))
