"""The CPU back end: gives a program layouts and addresses, packs its weights, and runs it."""
