"""The second back end: the same programs on an NVIDIA GPU. Only `driver` imports NVIDIA's libraries."""
