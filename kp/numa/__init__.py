"""A host: its topology, shared memory, and worker processes."""
