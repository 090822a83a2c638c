"""The entry point of a rank."""

import gc

gc.set_threshold(50_000)  # collecting as often as usual takes a tenth of the start

from kp.cluster.rank import main  # noqa: E402

main()
