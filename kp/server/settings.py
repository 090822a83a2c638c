"""What the operator decides, and the refusals that follow from it."""

from dataclasses import dataclass

from kp.errors import KpError


@dataclass(frozen=True)
class Settings:
    """The flags of `kp serve`, which documents them."""

    name: str
    host: str
    port: int
    api_key: str | None
    no_auth: bool
    origins: tuple[str, ...]
    host_names: tuple[str, ...]
    max_requests: int
    keep_alive_seconds: float
    drain_seconds: float


class HttpError(KpError):
    """A failure whose status is not 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
