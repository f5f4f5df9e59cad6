"""Kernels for the forward and backward pass of an MLP. Activations are float32, one row for each sample.

An MLP is an array of ``LAYER`` records, so that one compilation serves every depth. The records hold addresses: whoever
builds them keeps that memory alive.
"""

import numpy as np
from numba import carray

from sb3_primaldual.backends.compiled.simd import LANES, TILE, floats_at, load, repeat, store, total, transpose_tile
from sb3_primaldual.jit import inner_kernel, kernel

IDENTITY, RELU, TANH = range(3)
LAYER = np.dtype(
    [(size, np.int64) for size in ("n_in", "n_out", "activation")]
    + [(address, np.int64) for address in ("weight", "bias", "d_weight", "d_bias")]
    + [("norm_eps", np.float64)]  # 0 where the layer has no LayerNorm
)
# Below this many rows or outputs, dot products beat transposing the weights for ``_multiply``.
FEW = 12
# The rows of a wider matrix evict one another from the cache, so ``_multiply`` copies out each strip of columns.
WIDE = 64
ZERO, ONE = np.float32(0), np.float32(1)


@inner_kernel
def _matrix(address: int, n_rows: int, n_columns: int) -> np.ndarray:
    return carray(floats_at(address), (n_rows, n_columns))


@inner_kernel
def _take(address: int, n_rows: int, n_columns: int) -> tuple[np.ndarray, int]:
    """Cut a matrix from the tape, and return where the next one starts: on a cache line."""
    return _matrix(address, n_rows, n_columns), address + (4 * n_rows * n_columns + 63) // 64 * 64


@inner_kernel
def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """``out = left @ right``, four rows at a time."""
    last, strip, wide = len(out) - 1, right, right.shape[1] > WIDE
    if wide:
        memory = np.empty((len(right) + 1) * LANES, np.float32)
        skipped = (_first_line(memory) - np.int64(memory.ctypes.data)) // 4
        strip = memory[skipped : skipped + len(right) * LANES].reshape(len(right), LANES)
    for j in range(0, out.shape[1], LANES):
        for k in range(len(right) if wide else 0):
            store(strip, k, 0, load(right, k, j))
        for i in range(0, len(out), 4):
            i0, i1, i2, i3 = np.uintp(i), np.uintp(min(i + 1, last)), np.uintp(min(i + 2, last)), np.uintp(min(i + 3, last))
            sum0 = sum1 = sum2 = sum3 = repeat(ZERO)
            for k in range(len(right)):
                row = load(strip, k, 0 if wide else j)
                sum0 += repeat(left[i0, k]) * row
                sum1 += repeat(left[i1, k]) * row
                sum2 += repeat(left[i2, k]) * row
                sum3 += repeat(left[i3, k]) * row
            store(out, i0, j, sum0)
            store(out, i1, j, sum1)
            store(out, i2, j, sum2)
            store(out, i3, j, sum3)


@inner_kernel
def _transpose(matrix: np.ndarray, out: np.ndarray) -> None:
    n_rows, n_columns = matrix.shape
    for top in range(0, n_rows, TILE):
        tiled = n_columns - n_columns % TILE if top + TILE <= n_rows else 0
        for j in range(0, tiled, TILE):
            transpose_tile(matrix, top, j, out)
        for j in range(tiled, n_columns):
            for i in range(top, min(top + TILE, n_rows)):
                out[j, i] = matrix[i, j]


@inner_kernel
def _linear(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray, scratch: int) -> None:
    n_out, n_in = weight.shape
    if min(len(inputs), n_out) < FEW:
        for j in range(n_out):
            for i in range(len(inputs)):
                products = repeat(ZERO)
                for k in range(0, n_in, LANES):
                    products += load(inputs, i, k) * load(weight, j, k)
                out[i, j] = total(products) + bias[0, j]
    else:
        transposed = _matrix(scratch, n_in, n_out)
        _transpose(weight, transposed)
        _multiply(inputs, transposed, out)
        for i in range(len(out)):
            for j in range(0, n_out, LANES):
                store(out, i, j, load(out, i, j) + load(bias, 0, j))


@inner_kernel
def _layer_norm(rows: np.ndarray, inverse_std: np.ndarray, eps: np.float32) -> None:
    # Separate sweeps, so that the processor overlaps the sums of different rows.
    width = rows.shape[1]
    share = ONE / np.float32(width)
    for i in range(len(rows)):
        sums = repeat(ZERO)
        for j in range(0, width, LANES):
            sums += load(rows, i, j)
        mean = repeat(total(sums) * share)
        squares = repeat(ZERO)
        for j in range(0, width, LANES):
            store(rows, i, j, load(rows, i, j) - mean)
            squares += load(rows, i, j) * load(rows, i, j)
        inverse_std[0, i] = total(squares)
    for i in range(len(rows)):
        inverse_std[0, i] = ONE / np.sqrt(inverse_std[0, i] * share + eps)
    for i in range(len(rows)):
        for j in range(0, width, LANES):
            store(rows, i, j, load(rows, i, j) * repeat(inverse_std[0, i]))


@inner_kernel
def _layer_norm_backward(normed: np.ndarray, inverse_std: np.ndarray, grad: np.ndarray) -> None:
    width = grad.shape[1]
    share = ONE / np.float32(width)
    for i in range(len(grad)):
        sums = products = repeat(ZERO)
        for j in range(0, width, LANES):
            sums += load(grad, i, j)
            products += load(grad, i, j) * load(normed, i, j)
        mean, along = repeat(total(sums) * share), repeat(total(products) * share)
        for j in range(0, width, LANES):
            store(grad, i, j, (load(grad, i, j) - mean - load(normed, i, j) * along) * repeat(inverse_std[0, i]))


@inner_kernel
def _tanh(x: np.float32) -> np.float32:
    """tanh in arithmetic alone, which vectorises: a Padé approximant at x/4, then the double-angle formula twice."""
    limit = np.float32(10)
    y = (limit if x > limit else -limit if x < -limit else x) * np.float32(0.25)
    y2 = y * y
    above = y * (ONE + y2 * (np.float32(5 / 39) + y2 * (np.float32(2 / 715) + y2 * np.float32(1 / 135135))))
    below = ONE + y2 * (np.float32(6 / 13) + y2 * (np.float32(10 / 429) + y2 * np.float32(4 / 19305)))
    above, below = (above + above) * below, above * above + below * below
    return (above + above) * below / (above * above + below * below)


@inner_kernel
def _activate(activation: int, before: np.ndarray, after: np.ndarray) -> None:
    for i in range(before.size):
        x = before.flat[i]
        after.flat[i] = _tanh(x) if activation == TANH else ZERO if activation == RELU and x < 0 else x  # NaN stays NaN


@inner_kernel
def _activate_backward(activation: int, after: np.ndarray, grad: np.ndarray) -> None:
    for i in range(grad.size):
        y = after.flat[i]
        grad.flat[i] *= ONE - y * y if activation == TANH else ZERO if activation == RELU and y <= 0 else ONE


@inner_kernel
def _layer_on_tape(address: int, n_rows: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """A layer's values before and after its activation, its LayerNorm's factors, and where the next layer starts."""
    before, address = _take(address, n_rows, width)
    after, address = _take(address, n_rows, width)
    inverse_std, address = _take(address, 1, n_rows)
    return before, after, inverse_std, address


@inner_kernel
def _tape_size(layers: np.ndarray, n_rows: int) -> int:
    """How many floats of working memory a forward and a backward pass over ``n_rows`` need."""
    kept = widest = most_weights = 0
    for layer in layers:
        kept += n_rows * (2 * layer.n_out + 1) + 64
        widest, most_weights = max(widest, layer.n_out), max(most_weights, layer.n_out * layer.n_in)
    return kept + most_weights + 2 * n_rows * widest + 96


@inner_kernel
def _first_line(memory: np.ndarray) -> np.int64:
    return (np.int64(memory.ctypes.data) + 63) // 64 * 64


@kernel
def forward(layers: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the MLP's outputs, and the memory that holds what ``backward`` needs. Threads share nothing that is written."""
    memory = np.empty(_tape_size(layers, len(inputs)), np.float32)
    tape = _first_line(memory)
    for layer in layers:
        before, after, inverse_std, tape = _layer_on_tape(tape, len(inputs), layer.n_out)
        _linear(inputs, _matrix(layer.weight, layer.n_out, layer.n_in), _matrix(layer.bias, 1, layer.n_out), before, tape)
        if layer.norm_eps:
            _layer_norm(before, inverse_std, np.float32(layer.norm_eps))
        _activate(layer.activation, before, after)
        inputs = after
    return inputs.copy(), memory


@inner_kernel
def _deposit(values: np.ndarray, out: np.ndarray, share: np.float32, add: bool) -> None:
    for i in range(out.size):
        out.flat[i] = share * values.flat[i] + (out.flat[i] if add else ZERO)


@inner_kernel
def _parameter_gradients(
    layer: np.record, below: np.ndarray, grad: np.ndarray, share: np.float32, add: bool, scratch: int
) -> None:
    d_bias = _matrix(scratch, 1, layer.n_out)
    for j in range(0, layer.n_out, LANES):
        sums = repeat(ZERO)
        for i in range(len(grad)):
            sums += load(grad, i, j)
        store(d_bias, 0, j, sums)
    _deposit(d_bias, _matrix(layer.d_bias, 1, layer.n_out), share, add)

    d_weight = _matrix(scratch, layer.n_out, layer.n_in)
    if layer.n_in < min(layer.n_out, LANES):  # put the wider side in the lanes
        transposed = np.empty((layer.n_in, layer.n_out), np.float32)
        _multiply(below.T, grad, transposed)
        _transpose(transposed, d_weight)
    else:
        _multiply(grad.T, below, d_weight)
    _deposit(d_weight, _matrix(layer.d_weight, layer.n_out, layer.n_in), share, add)


@kernel
def backward(
    layers: np.ndarray, inputs: np.ndarray, memory: np.ndarray, grad: np.ndarray, share: float, add: bool, n_last: int
) -> np.ndarray:
    """Take ``grad``, in the outputs of the ``forward`` that gave ``memory``, back through the MLP. Spoils ``grad``.

    ``share`` times each parameter's gradient is added to what is there if ``add``, and otherwise replaces it. Returns the
    gradient in the last ``n_last`` columns of ``inputs``, which ``share`` does not scale.
    """
    n_rows, tape = len(inputs), _first_line(memory)
    starts = np.empty(len(layers), np.int64)
    widest = 0
    for index in range(len(layers)):
        starts[index] = tape
        tape = _layer_on_tape(tape, n_rows, layers[index].n_out)[3]
        widest = max(widest, layers[index].n_out)
    # Gradients alternate between two stretches of the tape.
    here, there = tape, _take(tape, n_rows, widest)[1]
    scratch = _take(there, n_rows, widest)[1]

    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        before, after, inverse_std, _ = _layer_on_tape(starts[index], n_rows, layer.n_out)
        _activate_backward(layer.activation, after, grad)
        if layer.norm_eps:
            _layer_norm_backward(before, inverse_std, grad)

        if share or not add:
            below = _layer_on_tape(starts[index - 1], n_rows, layer.n_in)[1] if index else inputs
            _parameter_gradients(layer, below, grad, np.float32(share), add, scratch)

        if index:
            d_below = _matrix(here, n_rows, layer.n_in)
            _multiply(grad, _matrix(layer.weight, layer.n_out, layer.n_in), d_below)
            grad, here, there = d_below, there, here

    first, d_inputs = layers[0], np.empty((n_rows, n_last), np.float32)
    if n_last:
        weight, columns = _matrix(first.weight, first.n_out, first.n_in), _matrix(scratch, first.n_out, n_last)
        for i in range(first.n_out):
            for j in range(0, n_last, LANES):
                store(columns, i, j, load(weight, i, first.n_in - n_last + j))
        _multiply(grad, columns, d_inputs)
    return d_inputs
