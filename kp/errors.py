"""The exceptions that kp raises on purpose."""


class KpError(Exception):
    """A failure that the user can act on. The message is one line: the cause, then the remedy."""


class ContextError(KpError):
    """A prompt does not fit the context."""


class WorkerError(KpError):
    """A worker died or stalled. Its engine answers no more requests."""


def format_bytes(count: float) -> str:
    """A size as messages and reports print it."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
