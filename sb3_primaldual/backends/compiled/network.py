"""A network of the policy as the kernels see it: addresses of its weights, its gradients and its optimiser's state."""

import numpy as np
import torch as th
from numba import carray

from sb3_primaldual.backends.compiled import adam, mlp
from sb3_primaldual.backends.compiled.eligibility import Layer, NotCompilable, check_optimizer
from sb3_primaldual.backends.compiled.simd import floats_at
from sb3_primaldual.jit import kernel


@kernel
def _follow(tensors: np.ndarray, leaders: np.ndarray, share: np.float32) -> None:
    for i in range(len(tensors)):
        own, leader = carray(floats_at(tensors[i, 0]), tensors[i, 1]), carray(floats_at(leaders[i, 0]), tensors[i, 1])
        for j in range(len(own)):
            own[j] += share * (leader[j] - own[j])


def _state_addresses(optimizer: th.optim.Optimizer) -> list[int]:
    return [value.data_ptr() for state in optimizer.state.values() for value in state.values()]


class Network:
    """One MLP, or several copies that share an optimiser."""

    def __init__(self, copies: list[list[Layer]], extra_parameters: list[th.Tensor]) -> None:
        self.parameters = [tensor for layers in copies for linear, _, _ in layers for tensor in (linear.weight, linear.bias)]
        self.parameters += extra_parameters
        self.grads = {parameter: th.zeros_like(parameter) for parameter in self.parameters}
        self.extents = np.array([(parameter.data_ptr(), parameter.numel()) for parameter in self.parameters])
        self.copies = [np.zeros(len(layers), mlp.LAYER) for layers in copies]
        for records, layers in zip(self.copies, copies, strict=True):
            for index, (linear, eps, activation) in enumerate(layers):
                tensors = (linear.weight, linear.bias, self.grads[linear.weight], self.grads[linear.bias])
                records[index] = (*linear.weight.shape[::-1], activation, *map(th.Tensor.data_ptr, tensors), eps)
        self.layers = self.copies[0]
        self.adam_addresses: list[int] | None = None

    def bind(self, optimizer: th.optim.Optimizer) -> None:
        """Point the Adam kernel at the optimiser's own state, which ``load_state_dict`` replaces."""
        check_optimizer(optimizer, self.parameters)
        self.group = optimizer.param_groups[0]
        for parameter in self.parameters:
            if parameter.grad is not self.grads[parameter]:  # zero_grad() drops it
                parameter.grad = self.grads[parameter]
        if self.adam_addresses == _state_addresses(optimizer):
            return
        records, storage = np.zeros(len(self.parameters), adam.PARAMETER), []
        for index, parameter in enumerate(self.parameters):
            state = optimizer.state[parameter]
            if not state:
                state["step"] = th.zeros((), dtype=th.float32)
                state["exp_avg"], state["exp_avg_sq"] = th.zeros_like(parameter), th.zeros_like(parameter)
            tensors = (parameter, self.grads[parameter], state["exp_avg"], state["exp_avg_sq"], state["step"])
            plain = all(tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous() for tensor in tensors)
            if not plain or any(tensor.shape != parameter.shape for tensor in tensors[:-1]):
                raise NotCompilable("the optimiser's state does not match its parameters")
            records[index] = (parameter.numel(), *map(th.Tensor.data_ptr, tensors))
            storage += [tensor.detach() for tensor in tensors]
        self.adam_records, self.adam_addresses, self.adam_storage = records, _state_addresses(optimizer), storage

    def step(self, grad_scale: float) -> None:
        group = self.group
        adam.step(self.adam_records, grad_scale, *map(float, (group["lr"], *group["betas"], group["eps"])))

    def follow(self, leader: Network, share: float) -> None:
        _follow(self.extents, leader.extents, np.float32(share))
