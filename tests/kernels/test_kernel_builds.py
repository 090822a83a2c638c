import os

import pytest

from kp import isa


@pytest.mark.parametrize("name", isa.supported())
def test_the_instruction_set_is_covered(name):
    if name not in isa.available():
        pytest.skip(f"no kernel test runs on {name}: it is not built")
    assert (os.environ.get("KP_CHECKED") == "1") == isa.core(name).IS_CHECKED
