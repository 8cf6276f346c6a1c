"""Triton kernels for many clients' convolutions at once, each client with its own filters.

They are matrix products whose second factor, the image's patches, is never stored. Images are rows by clients by
channels by height by width, and filters are contiguous within a client. No sum depends on the order of threads.
"""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _reach(
    down, across, exists,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, STRIDE: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """For each pixel, a bit for each line and each column of the filter that falls within the image.

    Comparing coordinates for every value of a patch would cost more than multiplying it.
    """
    bits = tl.zeros_like(down)
    for at in tl.static_range(SIDE):
        if BACKWARD:
            y, x = down - at, across - at
            in_height = (y >= 0) & (y < HEIGHT * STRIDE) & (y % STRIDE == 0)
            in_width = (x >= 0) & (x < WIDTH * STRIDE) & (x % STRIDE == 0)
        else:
            in_height, in_width = (down + at >= 0) & (down + at < HEIGHT), (across + at >= 0) & (across + at < WIDTH)
        bits |= tl.where(in_height, 1 << at, 0) | tl.where(in_width, 1 << (SIDE + at), 0)
    return tl.where(exists, bits, 0)


@triton.jit
def _needs(tap, exists, SIDE: tl.constexpr):
    """The bits of `_reach` that each place in the filter needs."""
    return tl.where(exists, (1 << (tap // SIDE)) | (1 << (SIDE + tap % SIDE)), -1)


@triton.jit(do_not_specialize=["rows", "row_stride", "client_stride"])
def convolve(
    images, filters, out, rows, row_stride, client_stride, filter_stride,
    CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    OUT_CHANNELS: tl.constexpr, OUT_HEIGHT: tl.constexpr, OUT_WIDTH: tl.constexpr,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, BACKWARD: tl.constexpr,
    PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """With `BACKWARD`, `images` is the output's gradient, and `out` gets the input's."""
    area: tl.constexpr = OUT_HEIGHT * OUT_WIDTH
    taps: tl.constexpr = SIDE * SIDE
    client = tl.program_id(2)
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row, down, across = pixel // area, pixel % area // OUT_WIDTH, pixel % OUT_WIDTH
    if BACKWARD:
        down, across = down + PADDING, across + PADDING
        corners = down // STRIDE * WIDTH + across // STRIDE
    else:
        down, across = down * STRIDE - PADDING, across * STRIDE - PADDING
        corners = down * WIDTH + across
    images += client * client_stride + row * row_stride + corners
    reach = _reach(down, across, row < rows, HEIGHT, WIDTH, SIDE, STRIDE, BACKWARD)
    filters += client.to(tl.int64) * filter_stride
    total = tl.zeros((OUTPUTS, PIXELS), tl.float32)
    for first in range(0, CHANNELS * taps, TERMS):
        term = first + tl.arange(0, TERMS)
        channel, tap = term // taps, term % taps
        if BACKWARD:
            shifts = channel * HEIGHT * WIDTH - tap // SIDE // STRIDE * WIDTH - tap % SIDE // STRIDE
            places = (channel * OUT_CHANNELS * taps + tap)[None, :] + (output * taps)[:, None]
        else:
            shifts = channel * HEIGHT * WIDTH + tap // SIDE * WIDTH + tap % SIDE
            places = term[None, :] + (output * CHANNELS * taps)[:, None]
        inside = (_needs(tap, channel < CHANNELS, SIDE)[:, None] & ~reach[None, :]) == 0
        patches = tl.load(images[None, :] + shifts[:, None], inside, 0.0)
        weights = tl.load(filters + places, (output < OUT_CHANNELS)[:, None] & (channel < CHANNELS)[None, :], 0.0)
        total = tl.dot(weights, patches, total, input_precision="ieee")
    pixels = (row * tl.num_programs(2) + client) * OUT_CHANNELS * area + pixel % area
    wanted = (output < OUT_CHANNELS)[:, None] & (row < rows)[None, :]
    tl.store(out + (pixels[None, :] + (output * area)[:, None]), total, wanted)


@triton.jit(do_not_specialize=["rows", "row_stride", "client_stride", "span"])
def filter_gradient(
    images, gradients, out, rows, row_stride, client_stride, span,
    CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    OUT_CHANNELS: tl.constexpr, OUT_HEIGHT: tl.constexpr, OUT_WIDTH: tl.constexpr,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
    PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """`out` is clients by parts by filters, where a part is the sum over `span` blocks of `PIXELS` pixels."""
    area: tl.constexpr = OUT_HEIGHT * OUT_WIDTH
    terms: tl.constexpr = CHANNELS * SIDE * SIDE
    blocks: tl.constexpr = (terms + TERMS - 1) // TERMS
    part, client = tl.program_id(1), tl.program_id(2)
    term = tl.program_id(0) % blocks * TERMS + tl.arange(0, TERMS)
    output = tl.program_id(0) // blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    channel, tap = term // (SIDE * SIDE), term % (SIDE * SIDE)
    images += client * client_stride + channel * HEIGHT * WIDTH + tap // SIDE * WIDTH + tap % SIDE
    needs = _needs(tap, term < terms, SIDE)
    total = tl.zeros((TERMS, OUTPUTS), tl.float32)
    for block in range(span):
        pixel = (part * span + block) * PIXELS + tl.arange(0, PIXELS)
        row = pixel // area
        down, across = pixel % area // OUT_WIDTH * STRIDE - PADDING, pixel % OUT_WIDTH * STRIDE - PADDING
        reach = _reach(down, across, row < rows, HEIGHT, WIDTH, SIDE, STRIDE, False)
        corners = row * row_stride + down * WIDTH + across
        patches = tl.load(images[:, None] + corners[None, :], (needs[:, None] & ~reach[None, :]) == 0, 0.0)
        pixels = (row * tl.num_programs(2) + client) * OUT_CHANNELS * area + pixel % area
        wanted = (row < rows)[:, None] & (output < OUT_CHANNELS)[None, :]
        slopes = tl.load(gradients + (pixels[:, None] + (output * area)[None, :]), wanted, 0.0)
        total = tl.dot(patches, slopes, total, input_precision="ieee")
    out += (client * tl.num_programs(1) + part).to(tl.int64) * OUT_CHANNELS * terms
    wanted = (term < terms)[:, None] & (output < OUT_CHANNELS)[None, :]
    tl.store(out + (term[:, None] + (output * terms)[None, :]), total, wanted)
