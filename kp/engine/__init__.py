"""Turns requests into steps, and runs them on the workers."""
