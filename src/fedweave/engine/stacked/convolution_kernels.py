"""Triton kernels for many clients' convolutions at once, each client with its own filters.

They are matrix products whose second factor, the image's patches, is never stored. Images are rows by clients by
channels by height by width, and filters are contiguous within a client. No sum depends on the order of threads.
"""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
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
    images += client * client_stride
    filters += client.to(tl.int64) * filter_stride
    total = tl.zeros((OUTPUTS, PIXELS), tl.float32)
    for first in range(0, CHANNELS * taps, TERMS):
        term = first + tl.arange(0, TERMS)
        channel, tap = term // taps, term % taps
        if BACKWARD:
            y = (down + PADDING)[None, :] - (tap // SIDE)[:, None]
            x = (across + PADDING)[None, :] - (tap % SIDE)[:, None]
            inside = (y >= 0) & (x >= 0) & (y % STRIDE == 0) & (x % STRIDE == 0)
            y, x = y // STRIDE, x // STRIDE
            places = (channel * OUT_CHANNELS * taps + tap)[None, :] + (output * taps)[:, None]
        else:
            y = (down * STRIDE - PADDING)[None, :] + (tap // SIDE)[:, None]
            x = (across * STRIDE - PADDING)[None, :] + (tap % SIDE)[:, None]
            inside = (y >= 0) & (x >= 0)
            places = term[None, :] + (output * CHANNELS * taps)[:, None]
        inside &= (y < HEIGHT) & (x < WIDTH) & (channel < CHANNELS)[:, None] & (row < rows)[None, :]
        corners = (row * row_stride)[None, :] + (channel * HEIGHT * WIDTH)[:, None]
        patches = tl.load(images + (corners + y * WIDTH + x), inside, 0.0)
        weights = tl.load(filters + places, (output < OUT_CHANNELS)[:, None] & (channel < CHANNELS)[None, :], 0.0)
        total = tl.dot(weights, patches, total, input_precision="ieee")
    pixels = (row * tl.num_programs(2) + client) * OUT_CHANNELS * area + pixel % area
    wanted = (output < OUT_CHANNELS)[:, None] & (row < rows)[None, :]
    tl.store(out + (pixels[None, :] + (output * area)[:, None]), total, wanted)


@triton.jit(do_not_specialize=["rows", "span"])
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
    images += client * client_stride
    total = tl.zeros((TERMS, OUTPUTS), tl.float32)
    for block in range(span):
        pixel = (part * span + block) * PIXELS + tl.arange(0, PIXELS)
        row = pixel // area
        y = (pixel % area // OUT_WIDTH * STRIDE - PADDING)[None, :] + (tap // SIDE)[:, None]
        x = (pixel % OUT_WIDTH * STRIDE - PADDING)[None, :] + (tap % SIDE)[:, None]
        inside = (y >= 0) & (x >= 0) & (y < HEIGHT) & (x < WIDTH) & (term < terms)[:, None] & (row < rows)[None, :]
        corners = (row * row_stride)[None, :] + (channel * HEIGHT * WIDTH)[:, None]
        patches = tl.load(images + (corners + y * WIDTH + x), inside, 0.0)
        pixels = (row * tl.num_programs(2) + client) * OUT_CHANNELS * area + pixel % area
        wanted = (row < rows)[:, None] & (output < OUT_CHANNELS)[None, :]
        slopes = tl.load(gradients + (pixels[:, None] + (output * area)[None, :]), wanted, 0.0)
        total = tl.dot(patches, slopes, total, input_precision="ieee")
    out += (client * tl.num_programs(1) + part).to(tl.int64) * OUT_CHANNELS * terms
    wanted = (term < terms)[:, None] & (output < OUT_CHANNELS)[None, :]
    tl.store(out + (term[:, None] + (output * terms)[None, :]), total, wanted)
