"""Pre-training of a trimmed DeepSeek in emulated low precision. It needs the `train` extra."""
