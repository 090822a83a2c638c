import os

import numpy as np
import pytest

from kp import isa

# amx-model is a build for these tests alone, which kp itself never chooses.
ISAS = [os.environ["KP_TEST_ISA"]] if "KP_TEST_ISA" in os.environ else isa.available()


@pytest.fixture(scope="session", params=ISAS)
def core(request):
    return isa.core(request.param)


@pytest.fixture(params=["int8", "bf16", "fp16", "fp32"])
def format(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
