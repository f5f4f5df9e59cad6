"""Kernels for the forward and backward pass of an MLP. Activations are float32, one row for each sample.

An MLP is an array of ``LAYER`` records, so that one compilation serves every depth. The records hold addresses: whoever
builds them keeps that memory alive.

numba compiles a function again for each constant argument, unless it is wrapped, as in ``np.intp(0)``.
"""

from functools import partial

import numpy as np

from sb3_primaldual.backends.compiled.activations import ELU, FORMULAS, GELU, IDENTITY, LEAKY_RELU, RELU, SILU, TANH
from sb3_primaldual.backends.compiled.simd import (
    LANES,
    LINE,
    TILE,
    Lanes,
    load,
    matrix_at,
    new_matrix,
    repeat,
    store,
    sweep,
    total,
    transpose_tile,
)
from sb3_primaldual.jit import inner_kernel, kernel

__all__ = ["ELU", "GELU", "IDENTITY", "LAYER", "LEAKY_RELU", "RELU", "SILU", "TANH", "backward", "forward"]

LAYER = np.dtype(
    [(size, np.int64) for size in ("n_in", "n_out", "activation")]
    + [(address, np.int64) for address in ("weight", "bias", "d_weight", "d_bias")]
    + [("norm_eps", np.float64)]  # 0 where the layer has no LayerNorm
)
# Below this many rows or outputs, dot products beat ``_multiply``.
FEW = 6
# A column of more rows than this crowds the fastest cache, so a weight's gradient is summed over equal batches.
MANY = 160
SMALL = 2**14  # so many bytes stay in that cache, however they are laid out
ZERO, ONE = np.float32(0), np.float32(1)


@inner_kernel
def _stride(width: int) -> int:
    """Rows that are an odd number of cache lines apart do not evict one another as a column is read."""
    return ((4 * width + LINE - 1) // LINE | 1) * (LINE // 4)


@inner_kernel
def _strided(matrix: np.ndarray) -> np.ndarray:
    """A view of the type that ``matrix_at`` gives, or a copy if ``matrix`` is not C-ordered."""
    return np.ascontiguousarray(matrix)[:, ::1]


@inner_kernel
def _transpose(matrix: np.ndarray, start: int, out: np.ndarray) -> None:
    """Fill the columns of ``out`` with the rows of ``matrix`` from ``start``, or as many as there are."""
    n_rows, n_columns = min(out.shape[1], len(matrix) - start), matrix.shape[1]
    for top in range(0, n_rows, TILE):
        tiled = n_columns - n_columns % TILE if top + TILE <= n_rows else 0
        for j in range(0, tiled, TILE):
            transpose_tile(matrix, start + top, j, out, top)
        for j in range(tiled, n_columns):
            for i in range(top, min(top + TILE, n_rows)):
                out[np.uintp(j), np.uintp(i)] = matrix[np.uintp(start + i), np.uintp(j)]


@inner_kernel
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, share: np.float32, base: np.ndarray, add: bool) -> None:
    """``out = share * left @ right``, plus ``base`` if ``add``. Either factor may be a transposed view."""
    last, depth = len(out) - 1, len(right)
    buffer = new_matrix(depth, LANES, LANES)
    for j in range(0, out.shape[1], LANES):
        # A strip of columns serves every row of ``left``. It is copied unless it is whole, and stays in the cache as it lies.
        address, width, stride = np.int64(right.ctypes.data) + 4 * j, min(LANES, out.shape[1] - j), right.strides[0] // 4
        if right.strides[1] != 4:
            _transpose(right.T, j, buffer)
            address, stride = np.int64(buffer.ctypes.data), LANES
        if share != 1 or width < LANES or (LANES != stride != _stride(stride) and 4 * stride * depth > SMALL):
            for k in range(depth):
                store(buffer, k, 0, repeat(share) * load(matrix_at(address, depth, width, stride), k, 0))
            address, stride = np.int64(buffer.ctypes.data), LANES
        strip = matrix_at(address, depth, LANES, stride)
        # Five rows of sums hide the latency of a multiply-add, and waste little of 64 or 128 rows.
        for i in range(0, len(out), 5):
            i0, i1, i2 = np.uintp(i), np.uintp(min(i + 1, last)), np.uintp(min(i + 2, last))
            i3, i4 = np.uintp(min(i + 3, last)), np.uintp(min(i + 4, last))
            sum0 = sum1 = sum2 = sum3 = sum4 = repeat(ZERO)
            if add:
                sum0, sum1, sum2 = load(base, i0, j), load(base, i1, j), load(base, i2, j)
                sum3, sum4 = load(base, i3, j), load(base, i4, j)
            for k in range(depth):
                row = load(strip, k, 0)
                sum0 += repeat(left[i0, k]) * row
                sum1 += repeat(left[i1, k]) * row
                sum2 += repeat(left[i2, k]) * row
                sum3 += repeat(left[i3, k]) * row
                sum4 += repeat(left[i4, k]) * row
            store(out, i0, j, sum0)
            store(out, i1, j, sum1)
            store(out, i2, j, sum2)
            store(out, i3, j, sum3)
            store(out, i4, j, sum4)


@inner_kernel
def _dot_products(many: np.ndarray, few: np.ndarray, out: np.ndarray, base: np.ndarray) -> None:
    """``out = many @ few.T + base``, four rows at a time."""
    last = len(many) - 1
    for i in range(0, len(many), 4):
        i0, i1, i2, i3 = np.uintp(i), np.uintp(min(i + 1, last)), np.uintp(min(i + 2, last)), np.uintp(min(i + 3, last))
        for j in range(len(few)):
            sum0 = sum1 = sum2 = sum3 = repeat(ZERO)
            for k in range(0, many.shape[1], LANES):
                row = load(few, j, k)
                sum0 += load(many, i0, k) * row
                sum1 += load(many, i1, k) * row
                sum2 += load(many, i2, k) * row
                sum3 += load(many, i3, k) * row
            out[i0, j], out[i1, j] = total(sum0) + base[i0, j], total(sum1) + base[i1, j]
            out[i2, j], out[i3, j] = total(sum2) + base[i2, j], total(sum3) + base[i3, j]


@inner_kernel
def _linear(layer: np.record, inputs: np.ndarray, out: np.ndarray) -> None:
    weight = matrix_at(layer.weight, layer.n_out, layer.n_in, layer.n_in)
    bias = matrix_at(layer.bias, len(out), layer.n_out, 0)
    if min(len(out), layer.n_out) >= FEW:
        _multiply(inputs, weight.T, out, ONE, bias, np.bool_(True))
    elif len(out) > layer.n_out:
        _dot_products(inputs, weight, out, bias)
    else:
        _dot_products(weight, inputs, out.T, bias.T)


def _activated(activation: int, after: Lanes, before: Lanes, mean: Lanes, factor: Lanes) -> tuple[Lanes]:
    return (FORMULAS[activation][0]((before - mean) * factor),)


def _through_activation(
    activation: int, grad: Lanes, before: Lanes, after: Lanes, mean: Lanes, factor: Lanes
) -> tuple[Lanes, ...]:
    normed = (before - mean) * factor
    grad *= FORMULAS[activation][1](normed, after)
    return grad, grad, grad * normed


_sum = sweep(lambda x: (None, x), n_sums=1)
_sum_of_squares = sweep(lambda x, mean: (None, (x - mean) * (x - mean)), n_sums=1)
_activate = sweep(*(partial(_activated, code) for code in sorted(FORMULAS)))
_activate_backward = sweep(*(partial(_through_activation, code) for code in sorted(FORMULAS)), n_sums=2)
_norm_backward = sweep(lambda grad, x, mean, factor, shift, along: ((grad - shift - (x - mean) * along) * factor,))


@inner_kernel
def _norm_and_activate(layer: np.record, before: np.ndarray, after: np.ndarray, moments: np.ndarray) -> None:
    """Write ``after``, and each row's mean and inverse deviation. Without a LayerNorm they are 0 and 1."""
    activation, eps, share = layer.activation, np.float32(layer.norm_eps), ONE / np.float32(layer.n_out)
    # Separate loops, so that the processor overlaps the sums of different rows.
    for i in range(len(before)):
        mean, factor = ZERO, ONE
        if eps:
            mean = share * _sum(0, (before,), i, ())[0]
            factor = ONE / np.sqrt(share * _sum_of_squares(0, (before,), i, (mean,))[0] + eps)
        moments[i, 0], moments[i, 1] = mean, factor
    for i in range(len(before)):
        _activate(activation, (after, before), i, (moments[i, 0], moments[i, 1]))


@inner_kernel
def _norm_and_activate_backward(
    layer: np.record, before: np.ndarray, after: np.ndarray, moments: np.ndarray, grad: np.ndarray
) -> None:
    """Turn the gradient in ``after`` into the gradient in ``before``, in place."""
    activation, normed, share = layer.activation, layer.norm_eps > 0, ONE / np.float32(layer.n_out)
    for i in range(len(grad)):
        mean, factor = moments[i, 0], moments[i, 1]
        sums, products = _activate_backward(activation, (grad, before, after), i, (mean, factor))
        if normed:
            _norm_backward(0, (grad, before), i, (mean, factor, share * sums, share * products * factor))


@inner_kernel
def _parameter_gradients(layer: np.record, inputs: np.ndarray, grad: np.ndarray, share: np.float32, add: bool) -> None:
    n_out, n_in = layer.n_out, layer.n_in
    d_weight, d_bias = matrix_at(layer.d_weight, n_out, n_in, n_in), matrix_at(layer.d_bias, 1, n_out, 0)
    for j in range(0, n_out, LANES):
        sums = repeat(ZERO)
        for i in range(len(grad)):
            sums += load(grad, i, j)
        store(d_bias, 0, j, repeat(share) * sums + (load(d_bias, 0, j) if add else repeat(ZERO)))

    # Work on the transpose where that leaves enough fewer lanes idle to pay for transposing.
    flip = n_out * (-n_in % LANES) - n_in * (-n_out % LANES) > n_in * n_out // 8
    left, right, out = (inputs, grad, new_matrix(n_in, n_out, _stride(n_out))) if flip else (grad, inputs, d_weight)
    if flip and add:
        _transpose(d_weight, np.intp(0), out)
    batch = len(grad) // (len(grad) // MANY + 1) + 1
    for top in range(0, max(len(grad), 1), batch):
        _multiply(left[top : top + batch].T, right[top : top + batch], out, share, out, add or top > 0)
    if flip:
        _transpose(out, np.intp(0), d_weight)


@inner_kernel
def _tape_start(layers: np.ndarray, n_rows: int, index: int) -> int:
    """How many floats the layers before ``index`` take up on the tape."""
    start = 0
    for earlier in range(index):
        start += 2 * n_rows * _stride(layers[earlier].n_out) + _stride(2 * n_rows)
    return start


@inner_kernel
def _on_tape(layers: np.ndarray, memory: np.ndarray, n_rows: int, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A layer's values before and after its activation, and the moments of each row."""
    address = (np.int64(memory.ctypes.data) + LINE - 1) // LINE * LINE + 4 * _tape_start(layers, n_rows, index)
    width = layers[index].n_out
    stride = _stride(width)
    before, after = matrix_at(address, n_rows, width, stride), matrix_at(address + 4 * n_rows * stride, n_rows, width, stride)
    return before, after, matrix_at(address + 8 * n_rows * stride, n_rows, 2, 2)


@kernel
def forward(layers: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the MLP's outputs, and the memory that holds what ``backward`` needs. Threads share nothing that is written."""
    n_rows, values = len(inputs), _strided(inputs)
    memory = np.empty((1, _tape_start(layers, n_rows, len(layers)) + LINE // 4), np.float32)
    outputs = np.empty((n_rows, layers[-1].n_out), np.float32)
    for index in range(len(layers)):
        before, after, moments = _on_tape(layers, memory, n_rows, index)
        if index == len(layers) - 1 and not (layers[index].activation or layers[index].norm_eps):  # nothing to keep
            _linear(layers[index], values, _strided(outputs))
            return outputs, memory
        _linear(layers[index], values, before)
        _norm_and_activate(layers[index], before, after, moments)
        values = after
    for i in range(n_rows):
        for j in range(0, outputs.shape[1], LANES):
            store(outputs, i, j, load(values, i, j))
    return outputs, memory


@kernel
def backward(
    layers: np.ndarray, inputs: np.ndarray, memory: np.ndarray, grad: np.ndarray, share: float, add: bool, n_last: int
) -> np.ndarray:
    """Take ``grad``, in the outputs of the ``forward`` that gave ``memory``, back through the MLP. May spoil ``grad``.

    ``share`` times each parameter's gradient is added to what is there if ``add``, and otherwise replaces it. Returns the
    gradient in the last ``n_last`` columns of ``inputs``, which ``share`` does not scale.
    """
    n_rows, d_values = len(inputs), _strided(grad)
    d_inputs = np.empty((n_rows, n_last), np.float32)
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        if layer.activation or layer.norm_eps:
            before, after, moments = _on_tape(layers, memory, n_rows, index)
            _norm_and_activate_backward(layer, before, after, moments, d_values)
        if share or not add:
            below = _on_tape(layers, memory, n_rows, index - 1)[1] if index else _strided(inputs)
            _parameter_gradients(layer, below, d_values, np.float32(share), add)
        if width := layer.n_in if index else n_last:
            d_below = new_matrix(n_rows, width, _stride(width)) if index else _strided(d_inputs)
            weight = matrix_at(layer.weight + 4 * (layer.n_in - width), layer.n_out, width, layer.n_in)
            _multiply(d_values, weight, d_below, ONE, d_below, np.bool_(False))
            d_values = d_below
    return d_inputs
