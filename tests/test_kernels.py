"""The MLP's kernels against torch's autograd, at sizes on both sides of every tile and vector."""

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_primaldual.backends.compiled import mlp

ACTIVATIONS = {mlp.IDENTITY: nn.Identity, mlp.RELU: nn.ReLU, mlp.TANH: nn.Tanh}
ACTIVATIONS |= {mlp.ELU: nn.ELU, mlp.SILU: nn.SiLU, mlp.GELU: nn.GELU, mlp.LEAKY_RELU: nn.LeakyReLU}
SIZES = [1, 2, 3, 5, 7, 8, 11, 12, 15, 16, 17, 31, 63, 64, 65, 70, 128, 131]


class Pair:
    """One MLP as the kernels' records, and as a double-precision torch module."""

    def __init__(self, rng, widths, activations, norms):
        self.layers, self.values, self.grads, modules = np.zeros(len(activations), mlp.LAYER), [], [], []
        for index, (activation, eps) in enumerate(zip(activations, norms, strict=True)):
            n_in, n_out = widths[index : index + 2]
            values = [rng.standard_normal((n_out, n_in), np.float32) / n_in**0.5, rng.standard_normal(n_out, np.float32)]
            grads = [rng.standard_normal(value.shape, np.float32) for value in values]
            self.layers[index] = (n_in, n_out, activation, *(array.ctypes.data for array in values + grads), eps)
            self.values += values
            self.grads += grads
            linear = nn.Linear(n_in, n_out)
            linear.weight.data, linear.bias.data = (th.tensor(value, dtype=th.float64) for value in values)
            norm = nn.LayerNorm(n_out, eps, elementwise_affine=False) if eps else nn.Identity()
            modules += [linear, norm, ACTIVATIONS[activation]()]
        self.module = nn.Sequential(*modules)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max(initial=1), equal_nan=False)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("share", "add"), [(1.0, False), (0.3, False), (0.0, False), (-2.0, True), (0.0, True)])
def test_passes_agree_with_autograd(activation, share, add):
    rng = np.random.default_rng([activation, add, int(10 * abs(share))])
    for _ in range(20):
        n_rows, *widths = rng.choice(SIZES, rng.integers(3, 7)).tolist()
        activations = [activation] * (len(widths) - 2) + [rng.choice([mlp.IDENTITY, activation])]
        n_rows = rng.choice([0, n_rows, 2 * mlp.MANY + n_rows], p=[0.05, 0.8, 0.15])
        pair = Pair(rng, widths, activations, [rng.choice([0, 1e-2]) for _ in activations])
        inputs, grad = (rng.standard_normal((n_rows, width), np.float32) for width in (widths[0], widths[-1]))
        n_last = int(rng.choice([0, rng.integers(widths[0]), widths[0]]))
        leaf = th.tensor(inputs, dtype=th.float64, requires_grad=True)
        expected = pair.module(leaf)
        expected.backward(th.tensor(grad, dtype=th.float64))
        earlier = [each * add for each in pair.grads]
        for each in () if add else pair.grads:
            each[:] = np.nan

        outputs, memory = mlp.forward(pair.layers, inputs)
        d_inputs = mlp.backward(pair.layers, inputs, memory, grad, share, add, n_last)

        assert_close(outputs, expected.detach().numpy())
        assert d_inputs.dtype == np.float32 and d_inputs.shape == (n_rows, n_last)
        assert_close(d_inputs, leaf.grad.numpy()[:, widths[0] - n_last :])
        for actual, old, parameter in zip(pair.grads, earlier, pair.module.parameters(), strict=True):
            assert_close(actual, old + share * parameter.grad.numpy())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_and_its_slope_are_accurate_at_every_scale(activation):
    pair = Pair(np.random.default_rng(0), [1, 1], [activation], [0])
    pair.values[0][:], pair.values[1][:] = 1, 0
    sizes = np.concatenate([np.linspace(0, 40, 20001), np.geomspace(1e-20, 1e30, 1000)])
    inputs = np.concatenate([-sizes, sizes], dtype=np.float32)[:, None]
    leaf = th.tensor(inputs, dtype=th.float64, requires_grad=True)
    expected = ACTIVATIONS[activation]()(leaf)
    expected.sum().backward()

    outputs, memory = mlp.forward(pair.layers, inputs)
    slopes = mlp.backward(pair.layers, inputs, memory, np.ones_like(inputs), 0.0, True, 1)

    np.testing.assert_allclose(outputs, expected.detach().numpy(), rtol=5e-7, atol=5e-7)
    np.testing.assert_allclose(slopes, leaf.grad.numpy(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("eps", [0, 1e-5])
@pytest.mark.parametrize("n_rows", [1, 13])
def test_a_nan_weight_gives_nan_outputs(activation, eps, n_rows):
    pair = Pair(np.random.default_rng(0), [3, 19, 19, 2], [activation, activation, mlp.IDENTITY], [eps, eps, 0])
    pair.values[0][17, 1] = np.nan
    assert np.isnan(mlp.forward(pair.layers, np.ones((n_rows, 3), np.float32))[0]).all()


def test_one_forward_pass_serves_several_backward_passes():
    rng = np.random.default_rng(0)
    pair = Pair(rng, [5, 33, 33, 2], [mlp.RELU, mlp.SILU, mlp.IDENTITY], [1e-5, 0, 0])
    inputs, grad = rng.standard_normal((9, 5), np.float32), rng.standard_normal((9, 2), np.float32)
    memory = mlp.forward(pair.layers, inputs)[1]
    first, second = (mlp.backward(pair.layers, inputs, memory, grad.copy(), 1.0, add, 5) for add in (False, True))
    np.testing.assert_array_equal(first, second)


def test_the_inputs_need_not_be_c_ordered():
    rng = np.random.default_rng(0)
    pair = Pair(rng, [20, 3], [mlp.IDENTITY], [0])
    inputs = rng.standard_normal((20, 9), np.float32).T
    assert_close(mlp.forward(pair.layers, inputs)[0], inputs @ pair.values[0].T + pair.values[1])
