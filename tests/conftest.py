import os
import signal

import pytest
import torch as th

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
th.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["compiled", "general"])
def path(request):
    return request.param
