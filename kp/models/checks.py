"""Refusals of configs that the layers would otherwise get wrong."""

from kp.checkpoint.config import Config
from kp.errors import KpError


def require(config: Config, holds: bool, what: str) -> None:
    if not holds:
        raise KpError(f"{what} in {config.source}; restore the config that came with the weights.")


def only(config: Config, key: str, *supported: object) -> None:
    """Refuse a setting that is given and is none of these."""
    value = config.values.get(key)
    if value is not None and value not in supported:
        raise KpError(
            f"{key} is {value!r} in {config.source}, which kp does not run; "
            f"choose a model where it is {' or '.join(map(repr, supported)) or 'absent'}."
        )


def only_each(config: Config, key: str, *supported: str) -> list[str]:
    """A list with a setting for each layer, empty if it is absent. Refuses any that is none of these."""
    settings = config.listed(key, str)
    for setting in settings:
        only(Config({key: setting}, source=config.source), key, *supported)
    return settings
