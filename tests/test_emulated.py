"""kp on CPUs that this machine is not, under qemu. This is a short form; scripts/emulate.py runs it all."""

import functools
import os
import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from guest import PATHS
from numpy.testing import assert_array_equal
from test_models import FP32_BOUND

from kp import isa
from kp.engine.scheduler import EXPAND_FROM

TESTS = Path(__file__).parent
sys.path.insert(0, str(TESTS.parent / "scripts"))
sys.path.insert(0, str(TESTS / "kernels"))

import cross  # noqa: E402
import emulate  # noqa: E402
from kernel_sums import integer_sums  # noqa: E402

COMPILER = os.environ.get("KP_EMULATE_WITH")  # unset in the short form


def arm(sve_bits, sme_bits=0):
    """i8mm and bf16, with these vector lengths. As on real cores, NEON traps in streaming mode."""
    sve = f"sve-default-vector-length={sve_bits // 8}" if sve_bits else "sve=off"
    sme = f"sme-default-vector-length={sme_bits // 8},sme_fa64=off" if sme_bits else "sme=off"
    return f"max,pauth=off,{sve},{sme}"


NEON = ["neon-i8mm", "neon", "portable"]
CPUS = {  # qemu's name, and the paths that it has, best first
    "nehalem": ("Nehalem", ["portable"]),
    "sandy-bridge": ("SandyBridge", ["portable"]),
    "haswell-without-fma": ("Haswell,-fma", ["portable"]),
    "haswell-without-xsave": ("Haswell,-xsave", ["portable"]),
    "haswell": ("Haswell", ["avx2", "portable"]),
    "cortex-a72": ("cortex-a72", ["portable"]),
    "neoverse-n1": ("neoverse-n1", ["neon", "portable"]),
    "a64fx": ("a64fx", ["sve512", "portable"]),  # it has SVE's dot product, but not NEON's
    "i8mm": (arm(0), NEON),
    "sve128": (arm(128), NEON),
    "sve256": (arm(256), ["sve256", *NEON]),
    "sve384": (arm(384), NEON),
    "sve512": (arm(512), ["sve512", *NEON]),
    "sve1024": (arm(1024), NEON),
    "sme128": (arm(128, 128), ["sme", *NEON]),
    "sme256": (arm(256, 256), ["sme", "sve256", *NEON]),
    "sme512": (arm(128, 512), ["sme", *NEON]),
    "sme2048": (arm(128, 2048), ["sme", *NEON]),
    "sve512-sme512": (arm(512, 512), ["sve512-sme", "sme", "sve512", *NEON]),
}
X86 = [name for name in CPUS if name.startswith(("nehalem", "sandy", "haswell"))]
# One for each Arm path. SME's tiles take 16 passes at 128 bits, one at 512, and are used in part beyond.
TESTED = ["cortex-a72", "neoverse-n1", "i8mm", "sve256", "a64fx", "sme128", "sme2048", "sve512-sme512"]
KERNEL_TESTS = "-P", "-m", "pytest", "--quiet", "-pno:cacheprovider", TESTS / "kernels"
BOUNDS = {"int8": tiny.INT8_BOUND, "bf16": tiny.BF16_BOUND, "fp32": FP32_BOUND}
if COMPILER:
    # With pages of 64 KiB, qemu 7's a64fx crashes as it imports ml_dtypes. Another CPU has its path.
    CHOOSING, MODELLED = [*CPUS], [*(cpu.replace("a64fx", "sve512") for cpu in TESTED), "haswell", "nehalem"]
    KERNELS = {"products": "products or narrow or sums", "attention": "attention or indexer"}
    KERNELS["others"] = f"not ({' or '.join(KERNELS.values())})"
else:
    CHOOSING = ["nehalem", "haswell", "cortex-a72", "i8mm", "sve512-sme512"]
    TESTED, MODELLED = ["i8mm", "sve512-sme512"], ["i8mm"]
    BOUNDS = {"int8": tiny.INT8_BOUND}
    KERNELS = {"some": "every_row_count_matches or reuse or sums.py or rms_norm or routers or own_mask"}


@pytest.fixture(scope="module", autouse=True)
def tools():
    needed = "qemu-aarch64", "qemu-x86_64", "apt-get", (COMPILER or cross.ARM_GCC).split()[0]
    if platform.machine() != "x86_64" or not all(map(shutil.which, needed)):
        (pytest.fail if COMPILER else pytest.skip)(
            "emulation needs an x86 Debian or Ubuntu, with gcc-aarch64-linux-gnu and qemu-user"
        )


def for_kernel_tests(path):
    return {"KP_ISA": path, "KP_TEST_ISA": path, "KP_EMULATED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@functools.cache
def built(path):
    return cross.build(COMPILER or cross.ARM_GCC, sorted({path, "portable"}), quick=not COMPILER)


@pytest.fixture
def run(cpu, tmp_path):
    """Runs Python on the test's CPU, and returns its stdout."""
    if cpu in X86:
        python = emulate.x86_python(tmp_path)
    else:
        qemu = cross.qemu_for_sme() if "sme" in cpu else "qemu-aarch64"
        python = emulate.arm_python(tmp_path, qemu, built(CPUS[cpu][1][0]))

    def run(*arguments, stdin=b"", **env):
        env = os.environ | {"QEMU_CPU": CPUS[cpu][0], "KP_ISA": ""} | env
        done = subprocess.run([python, *arguments], input=stdin, env=env, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
        return done.stdout

    return run


@pytest.mark.parametrize("cpu", CHOOSING)
def test_the_best_path_that_runs_is_chosen_and_the_others_are_refused(run, cpu):
    paths = CPUS[cpu][1]

    supported, chosen, sums, errors = pickle.loads(run(TESTS / "guest.py"))

    assert (supported, chosen) == (paths, paths[0])
    for expected in integer_sums(isa.core(), bounded=True):  # this machine's own path's, and NumPy's
        assert_array_equal(sums, expected)
    assert errors.keys() == set(PATHS) - set(paths)
    for name, error in errors.items():
        assert error.startswith(
            f"KP_ISA is '{name}', but this CPU has no path of that name; unset it or use {chosen}"
        )


@pytest.mark.parametrize("part", KERNELS)
@pytest.mark.parametrize("cpu", TESTED)
def test_kernels_pass(run, cpu, part):
    report = run(*KERNEL_TESTS, "-k", KERNELS[part], **for_kernel_tests(CPUS[cpu][1][0]))
    print(cpu, part, report.decode().splitlines()[-1])


@pytest.mark.parametrize("weights", BOUNDS)
@pytest.mark.parametrize("cpu", MODELLED)
def test_deepseek_on_two_workers_matches_transformers(run, cpu, weights, checkpoint):
    """With int8, pages have 64 KiB, and a second prompt is long enough to expand its attention."""
    settable = (
        cpu not in X86 and "sme" not in cpu and cross.qemu_version("qemu-aarch64") < 9
    )  # no later one can
    page_bytes = 64 << 10 if weights == "int8" and settable else 4 << 10
    prompts = [tiny.prompt(35), tiny.prompt(EXPAND_FROM)][: 2 if weights == "int8" else 1]
    order, model = pickle.dumps((prompts, tiny.params(5))), checkpoint("deepseek")

    reply = run(TESTS / "guest.py", model, weights, stdin=order, QEMU_PAGESIZE=str(page_bytes))

    chosen, pages, logits, completions = pickle.loads(reply)
    assert (chosen, pages) == (CPUS[cpu][1][0], page_bytes)
    expected = tiny.oracle_logits(model, [a + b.token_ids for a, b in zip(prompts, completions, strict=True)])
    errors = [
        tiny.row_errors(logits, expected[0][: len(logits)]),
        *map(tiny.decode_errors, completions, expected, strict=True),
    ]
    worst = max(map(np.max if weights == "fp32" else np.median, errors))
    print(f"{chosen}, {weights}: {worst:.1e}")
    assert worst < BOUNDS[weights]


@pytest.mark.skipif(not COMPILER, reason="scripts/emulate.py runs it")
def test_threads_meet_rightly_in_any_memory_order():
    """qemu keeps x86's strong order. ThreadSanitizer holds the kernels to C's, which is weaker than Arm's."""
    tree = cross.build("gcc -fsanitize=thread", ["portable"], quick=True)
    env = for_kernel_tests("portable") | {"PYTHONPATH": str(tree), "OPENBLAS_NUM_THREADS": "1"}
    preload = "LD_PRELOAD=" + cross.run("gcc", "-print-file-name=libtsan.so").strip()

    # It needs fixed addresses, and ends with an error status if it has seen a race.
    cross.run("setarch", "--addr-no-randomize", "env", preload, sys.executable, *KERNEL_TESTS, env=env)
