"""From observations to the first layer's input, as SB3's preprocessing and ``Scales`` would do it."""

import numpy as np

from sb3_primaldual.jit import kernel


@kernel
def standardize(observations: np.ndarray, count: np.ndarray, mean: np.ndarray, std: np.ndarray, clip: float) -> np.ndarray:
    out = observations.copy()
    if count[0] > 0:
        limit = np.float32(clip)
        for j in range(len(mean)):
            factor = 1 / np.float64(std[j]) if std[j] > 0 else 0.0
            for i in range(len(out)):
                x = np.float32((out[i, j] - mean[j]) * factor)
                out[i, j] = limit if x > limit else -limit if x < -limit else x  # NaN stays NaN
    return out


@kernel
def one_hot(observations: np.ndarray, n: int) -> np.ndarray:
    out = np.zeros((len(observations), n), np.float32)
    for i in range(len(observations)):
        if not 0 <= observations[i] < n:
            raise ValueError("An observation lies outside the Discrete observation space.")
        out[i, observations[i]] = 1
    return out
