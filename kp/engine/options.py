"""The options of `LLM`, checked. It imports little, since `kp --help` lists their choices."""

import os
import re
from collections import Counter
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Literal, get_args

from kp.errors import KpError
from kp.ops import Format, Precision
from kp.plan import Placement
from kp.request import check_choice, check_number

CacheFormat = Literal["bf16", "int8", "fp32"]
Drafts = Literal["auto", "off", "mtp", "ngram"]
PlacementChoice = Literal["auto", Placement]

MOST_HOSTS = 1024
_HOST_NAME = re.compile(r"(?!\d+$)[A-Za-z0-9_][A-Za-z0-9_.-]*")  # only `kp plan` takes a count
_CHOICES = {"weights": Precision, "kv": CacheFormat, "speculate": Drafts, "placement": PlacementChoice}
_LEAST = {"max_context": 2, "cache_tokens": 2, "expert_copies": 0}


@dataclass(frozen=True)
class Options:
    """Those that shape memory. None is chosen by `Blueprint`."""

    weights: Precision | None = None
    kv: Format | None = None
    placement: str | None = None
    max_context: int | None = None
    cache_tokens: int | None = None
    expert_load: str | os.PathLike[str] | None = None
    expert_copies: int | None = None
    record_load: str | os.PathLike[str] | None = None
    uniform_routing: bool = False
    speculate: str = "auto"

    def __post_init__(self) -> None:
        for name in (option.name for option in fields(self)):
            if (value := getattr(self, name)) is None:
                continue
            if name in _CHOICES:
                check_choice(name, value, get_args(_CHOICES[name]))
            elif name in _LEAST:
                check_number(name, value, Integral, _LEAST[name], 2**31 - 1)
                object.__setattr__(self, name, int(value))  # a NumPy integer would overflow
        if self.expert_copies and self.expert_load is None:
            raise KpError("expert_copies needs expert_load, which says what to copy; give both.")

    def placement_on(self, hosts: int) -> Placement:
        """Slices keep every worker's memory busy even when one request chooses the experts. Whole experts
        suit the many requests of a cluster, and are what a recorded load moves."""
        whole = hosts > 1 or self.expert_load is not None
        return "whole" if self.placement == "whole" or (whole and self.placement != "sliced") else "sliced"


def host_names(hosts: object) -> list[str]:
    """A list, or names between commas. Equal names become neighbours."""
    names = hosts.split(",") if isinstance(hosts, str) else hosts
    if not isinstance(names, list | tuple) or not 0 < len(names) <= MOST_HOSTS:
        raise KpError(f"hosts must be a list of 1 to {MOST_HOSTS:,} names, such as ['a', 'b'].")
    for name in names:
        if not isinstance(name, str) or not _HOST_NAME.fullmatch(name.strip()):
            raise KpError(f"{name!r} is not a host; give names or IPv4 addresses, with commas between them.")
    return [*Counter(name.strip() for name in names).elements()]
