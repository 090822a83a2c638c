"""The entry point of a rank."""

from kp.cluster.rank import main

main()
