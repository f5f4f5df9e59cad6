"""Gradient clipping and ``torch.optim.Adam`` as kernels, over an array of ``PARAMETER`` records."""

import numpy as np
from numba import carray

from sb3_primaldual.backends.compiled.simd import floats_at
from sb3_primaldual.jit import kernel

ADDRESSES = ("data", "grad", "exp_avg", "exp_avg_sq", "step")
PARAMETER = np.dtype([(field, np.int64) for field in ("size", *ADDRESSES)])
# A dead unit's moments decay into subnormal numbers, on which many processors are a hundred times slower.
NEGLIGIBLE = np.float32(1e-30)


@kernel
def gradient_norm(parameters: np.ndarray) -> float:
    squares = np.float32(0)
    for parameter in parameters:
        grad = carray(floats_at(parameter.grad), parameter["size"])
        for i in range(len(grad)):
            squares += grad[i] * grad[i]
    return np.sqrt(squares)


@kernel
def step(parameters: np.ndarray, grad_scale: float, learning_rate: float, beta1: float, beta2: float, eps: float) -> None:
    scale, gain1, gain2, epsilon = np.float32(grad_scale), np.float32(1 - beta1), np.float32(1 - beta2), np.float32(eps)
    for parameter in parameters:
        size = parameter["size"]
        data, grad = carray(floats_at(parameter["data"]), size), carray(floats_at(parameter.grad), size)
        exp_avg, exp_avg_sq = carray(floats_at(parameter.exp_avg), size), carray(floats_at(parameter.exp_avg_sq), size)
        count = carray(floats_at(parameter.step), 1)
        count[0] += 1
        step_size = np.float32(learning_rate / (1 - beta1 ** np.float64(count[0])))
        unbias = np.float32(1 / (1 - beta2 ** np.float64(count[0])))
        for i in range(size):
            g = grad[i] * scale
            mean = exp_avg[i] + gain1 * (g - exp_avg[i])
            square = exp_avg_sq[i] + gain2 * (g * g - exp_avg_sq[i])
            exp_avg[i] = np.float32(0) if abs(mean) < NEGLIGIBLE else mean
            exp_avg_sq[i] = np.float32(0) if square < NEGLIGIBLE else square
            data[i] -= step_size * mean / (np.sqrt(square * unbias) + epsilon)
