"""Making torch's draws a model's own. Initialisers, dropout and torch.distributions know only the process's generator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th

TORCH_GENERATOR = threading.RLock()  # held by whichever model is drawing from it


@contextmanager
def torch_draws_from(rng: np.random.Generator, device: th.device) -> Iterator[None]:
    """Seed torch from ``rng`` for the block, and then leave it as it was."""
    generator = th.cuda.default_generators[device.index or 0] if device.type == "cuda" else th.default_generator
    with TORCH_GENERATOR:
        before = generator.get_state()
        generator.manual_seed(rng.bit_generator.random_raw())
        try:
            yield
        finally:
            generator.set_state(before)
