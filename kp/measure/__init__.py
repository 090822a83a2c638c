"""Measurements of a loaded model, made through `LLM`."""
