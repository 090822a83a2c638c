import numpy as np
import pytest

from kp import isa

MODELS = ["amx-model"] if isa.is_built("amx-model") else []  # scripts/test.sh builds it


@pytest.fixture(scope="session", params=[*isa.available(), *MODELS])
def core(request):
    return isa.core(request.param)


@pytest.fixture(params=["int8", "bf16", "fp16", "fp32"])
def format(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
