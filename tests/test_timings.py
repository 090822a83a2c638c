"""scripts/timings.py, on its two cheapest rows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts" / "timings.py"


def test_a_row_is_set_beside_its_reference_scaled_to_the_same_work():
    command = [sys.executable, SCRIPT, "^prepare .* messages", "--threads=1", "--json"]
    small, large = map(json.loads, subprocess.check_output(command).splitlines())
    assert (small["row"], small["reference"]) == ("prepare 200 messages", None)
    assert (large["row"], large["reference"]) == ("prepare 2,000 messages", "10 x (prepare 200 messages)")
    assert large["over"] == pytest.approx(large["seconds"] / (10 * small["seconds"]))
