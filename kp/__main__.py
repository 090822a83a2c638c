"""`python -m kp`."""

from kp.cli import main

if __name__ == "__main__":
    main()
