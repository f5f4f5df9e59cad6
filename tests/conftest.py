import os

import pytest
import torch as th

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
th.set_num_threads(1)


@pytest.fixture(params=["compiled", "general"])
def path(request):
    return request.param
