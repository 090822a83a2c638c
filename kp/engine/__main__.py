"""The entry point of a worker process."""

import gc

gc.set_threshold(50_000)  # collecting as often as usual takes a tenth of the start

from kp.engine.worker import serve  # noqa: E402
from kp.numa.group import Member  # noqa: E402

Member.main(serve)
