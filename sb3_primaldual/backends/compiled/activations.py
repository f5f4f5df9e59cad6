"""The activations and their slopes, in vector arithmetic alone. Each maps NaN to NaN. Kernels inline this file."""

import math
from collections.abc import Callable

from sb3_primaldual.backends.compiled.simd import Lanes

IDENTITY, RELU, TANH, ELU, SILU, GELU, LEAKY_RELU = range(7)
LEAK = 0.01


def _polynomial(x: Lanes, constant: float, *higher: float) -> Lanes:
    return constant + x * (_polynomial(x, *higher) if len(higher) > 1 else higher[0])


def _exp(x: Lanes) -> Lanes:
    """For x ≤ 0, as 2ⁿ times a Taylor series. Tiny results become 0, since their products would be subnormal, and slow."""
    rounder = 1.5 * 2**23 + 127  # adding it rounds to a whole number, and leaves the exponent of 2ⁿ in the lowest bits
    rounded = x * math.log2(math.e) + rounder
    rest = x - (rounded - rounder) * math.log(2)
    return x.where("<", -30, 0, rounded.shift_bits(23) * _polynomial(rest, *(1 / math.factorial(n) for n in range(7))))


def _tanh(x: Lanes) -> Lanes:
    """The minimax ratio of polynomials on [-9, 9], whose relative error is 2e-8 before rounding."""
    x = x.where(">", 9, 9, x)
    x = x.where("<", -9, -9, x)
    above = x * _polynomial(x * x, 1, 0.133839753, 0.00349899011, 2.06611639e-05, 1.3419684e-08)
    return above / _polynomial(x * x, 1, 0.467172967, 0.0258901837, 0.00032910286, 7.8046732e-07)


def _sigmoid(x: Lanes) -> Lanes:
    small = _exp(abs(x) * -1)
    return x.where("<", 0, small, 1) / (1 + small)


def _normal_density(x: Lanes) -> Lanes:
    return _exp(x * x * -0.5) * (1 / math.sqrt(math.tau))


def _normal_cdf(x: Lanes) -> Lanes:
    """Zelen and Severo's approximation, within 7.5e-8."""
    t = 1 / (1 + 0.2316419 * abs(x))
    tail = _normal_density(x) * t * _polynomial(t, 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
    return x.where("<", 0, tail, 1 - tail)


# Each activation, and its slope as a function of the input x and the output y.
FORMULAS: dict[int, tuple[Callable[[Lanes], Lanes], Callable[[Lanes, Lanes], Lanes | float]]] = {
    IDENTITY: (lambda x: x, lambda x, y: 1),
    RELU: (lambda x: x.where("<", 0, 0, x), lambda x, y: x.where("<=", 0, 0, 1)),
    TANH: (_tanh, lambda x, y: 1 - y * y),
    ELU: (lambda x: x.where("<", 0, _exp(x) - 1, x), lambda x, y: x.where("<", 0, y + 1, 1)),
    SILU: (lambda x: x * _sigmoid(x), lambda x, y: _sigmoid(x) + y * _sigmoid(x * -1)),
    GELU: (lambda x: x * _normal_cdf(x), lambda x, y: _normal_cdf(x) + x * _normal_density(x)),
    LEAKY_RELU: (lambda x: x * x.where("<", 0, LEAK, 1), lambda x, y: x.where("<=", 0, LEAK, 1)),
}
