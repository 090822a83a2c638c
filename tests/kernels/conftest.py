import numpy as np
import pytest

from kp import isa


@pytest.fixture(scope="session", params=isa.available())
def core(request):
    return isa.core(request.param)


@pytest.fixture(params=["int8", "bf16", "fp16", "fp32"])
def format(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
