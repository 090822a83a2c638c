"""What test_emulated.py runs on an emulated CPU. It pickles to stdout what the host is to judge.

guest.py                  which paths run here, and what the others' errors say
guest.py FOLDER WEIGHTS   a model on two workers, for the pickled prompts and parameters on stdin
"""

import mmap
import os
import pickle
import sys
from pathlib import Path

from kp import KpError, isa

PATHS = ["amx", "avx512-bf16", "avx512", "avx-vnni", "avx2"]
PATHS += ["sve512-sme", "sme", "sve512", "sve256", "neon-i8mm", "neon", "portable"]


def choice():
    sys.path.insert(0, str(Path(__file__).with_name("kernels")))
    from kernel_sums import integer_sums

    chosen, sums, errors = isa.chosen(), integer_sums(isa.core(), bounded=True)[0], {}
    for name in set(PATHS) - set(isa.supported()):
        os.environ["KP_ISA"] = name
        try:
            isa.core()
        except KpError as error:
            errors[name] = str(error)
    return isa.supported(), chosen, sums, errors


def answers(folder, weights):
    from kp import LLM

    prompts, params = pickle.load(sys.stdin.buffer)
    with LLM(folder, weights, workers=2, max_context=256, cache_tokens=1024) as llm:
        return isa.chosen(), mmap.PAGESIZE, llm.logits(prompts[0]), llm.generate(prompts, params)


if __name__ == "__main__":
    pickle.dump(answers(*sys.argv[1:]) if sys.argv[1:] else choice(), sys.stdout.buffer)
