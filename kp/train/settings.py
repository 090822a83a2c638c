"""A run's TOML file, checked. Nothing here imports torch, so a mistake is reported at once."""

import difflib
import glob
import os
import sysconfig
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from kp.checkpoint.files import read_text
from kp.errors import KpError

_MOST = 2**30 - 1


def _key(default: float, least: float = 0, most: float = _MOST) -> Any:
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class Model:
    """Under the names of config.json. A checkpoint to start from replaces these defaults."""

    start_from: str = ""
    model_type: Literal["deepseek_v3", "deepseek_v32"] = "deepseek_v3"
    vocab_size: int = _key(2048, 257, 2**20)
    hidden_size: int = _key(256, 1)
    num_hidden_layers: int = _key(2, 1, 1024)
    first_k_dense_replace: int = 1
    num_nextn_predict_layers: int = _key(1, 0, 1)
    intermediate_size: int = _key(512, 1)
    moe_intermediate_size: int = _key(128, 1)
    n_routed_experts: int = _key(8, 2, 4096)
    n_shared_experts: int = _key(1, 1)
    num_experts_per_tok: int = _key(2, 1)
    n_group: int = _key(2, 1)
    topk_group: int = _key(1, 1)
    routed_scaling_factor: float = 2.5
    num_attention_heads: int = _key(4, 1)
    q_lora_rank: int = 128
    kv_lora_rank: int = _key(64, 2)
    qk_nope_head_dim: int = _key(32, 2)
    qk_rope_head_dim: int = _key(32, 2)
    v_head_dim: int = _key(32, 1)
    index_n_heads: int = _key(4, 1)
    index_head_dim: int = _key(32, 2)
    index_topk: int = _key(2048, 1)
    rope_theta: float = _key(10000.0, 2)
    max_position_embeddings: int = _key(4096, 2)
    initializer_range: float = 0.02


@dataclass(frozen=True)
class Data:
    files: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    column: str = "text"
    tokenizer: str = ""
    held_out_tokens: int = _key(16384, 2, 2**24)
    shuffle_tokens: int = _key(2**20, 1)


@dataclass(frozen=True)
class Precision:
    format: Literal["bf16", "mxfp8", "hif8", "fp32"] = "bf16"
    scale_rule: Literal["round-up", "floor"] = "round-up"
    gradient_element: Literal["e4m3", "e5m2"] = "e4m3"
    scaling: Literal["delayed", "current"] = "delayed"
    refresh_every: int = _key(10, 1)


@dataclass(frozen=True)
class Train:
    steps: int = _key(500, 1)
    sequence_length: int = _key(128, 2, 2**20)
    batch: int = _key(8, 1, 2**20)
    micro_batch: int = _key(1, 1)
    seed: int = _key(0, 0, 2**63 - 1)
    learning_rate: float = 2e-3
    warmup_steps: int = 50
    final_rate_share: float = _key(0.1, 0, 1)
    weight_decay: float = 0.1
    clip_norm: float = _key(1.0, 1e-9)
    bias_rate: float = 1e-3
    balance_weight: float = 1e-4
    mtp_weight: float = 0.3
    indexer_warmup_steps: int = 0
    indexer_warmup_rate: float = 1e-3
    activation_checkpointing: bool = False
    eval_every: int = _key(50, 1)
    save_every: int = _key(50, 1)


@dataclass(frozen=True)
class Settings:
    model: Model
    data: Data
    precision: Precision
    train: Train
    source: Path
    given: frozenset[str]  # the keys of [model] that the user set


_SECTIONS: dict[str, Any] = {"model": Model, "data": Data, "precision": Precision, "train": Train}
_FORMAT_OF = {"scale_rule": "mxfp8", "gradient_element": "mxfp8", "scaling": "hif8", "refresh_every": "hif8"}


def load(path: Path, changes: Sequence[str] = ()) -> Settings:
    """`changes` are SECTION.KEY=VALUE. Their paths start at the working directory, the file's beside it."""
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise KpError(f"{path} is not TOML ({error}); fix it, following the files in examples/.") from None
    values: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}

    def put(section: str, key: str, value: Any, where: str, base: Path) -> None:
        known = {f"{name}.{f.name}": f for name, kind in _SECTIONS.items() for f in fields(kind)}
        if (name := f"{section}.{key}".lstrip(".")) not in known:
            raise KpError(f"{name} in {where} is not a setting; {_suggest(name, known)}.")
        value = _checked(known[name], value, f"{name} is {value!r} in {where}")
        if key in ("files", "held_out"):
            value = tuple(_pattern(base, item) for item in value)
        elif key in ("start_from", "tokenizer") and value:  # unless it is there, it is a hub name
            folder = base / os.path.expanduser(value)
            value = str(folder.resolve()) if folder.exists() else value
        values[section][key] = value

    for section, table in tables.items():
        for key, value in table.items() if isinstance(table, dict) else ():
            put(section, key, value, str(path), path.parent)
        if not isinstance(table, dict):
            put("", section, table, str(path), path.parent)
    written = values["precision"].keys() & _FORMAT_OF
    for change in changes:
        name, _, text = change.partition("=")
        section, _, key = name.strip().rpartition(".")
        put(section, key, _value(text), "--set", Path())
        if key == "format":  # --set cannot remove the file's keys for another format, so they lapse
            chosen = values["precision"]["format"]
            values["precision"] = {
                k: v for k, v in values["precision"].items() if k not in written or _FORMAT_OF[k] == chosen
            }

    sections = {section: kind(**values[section]) for section, kind in _SECTIONS.items()}
    settings = Settings(**sections, source=path, given=frozenset(values["model"]))
    train, chosen = settings.train, settings.precision.format
    if not settings.data.files:
        raise KpError(f"data.files is missing from {path}; list Parquet, JSON Lines or text files there.")
    if key := next((key for key in values["precision"] if _FORMAT_OF.get(key, chosen) != chosen), ""):
        raise KpError(f"precision.{key} is for {_FORMAT_OF[key]}, and the format is {chosen}; remove it.")
    if train.indexer_warmup_steps >= train.steps and not settings.model.start_from:
        raise KpError(
            f"train.indexer_warmup_steps takes all {train.steps:,} steps, so only the indexers of a random "
            "model would learn; lower it, or raise train.steps."
        )
    micro_batch = min(train.micro_batch, train.batch)
    if train.batch % micro_batch:
        raise KpError(
            f"train.micro_batch {micro_batch} does not divide train.batch {train.batch}; change one."
        )
    return replace(settings, train=replace(train, micro_batch=micro_batch))


def _pattern(base: Path, item: str) -> str:
    """A path, or else a pattern, in which the names of the config's own folders match only themselves."""
    item = os.path.expanduser(item.replace("{stdlib}", sysconfig.get_path("stdlib")))
    return str(base / item if os.path.exists(base / item) else Path(glob.escape(str(base)), item))


def _value(text: str) -> Any:
    """A shell takes the quotes off a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _suggest(name: str, known: Collection[str]) -> str:
    elsewhere = [other for other in known if other.partition(".")[2] == name.rpartition(".")[2]]
    if close := elsewhere or difflib.get_close_matches(name, known, 1, 0.7):
        return "the nearest is {1} under [{0}]".format(*close[0].split("."))
    return "docs/train.md lists them"


def _checked(key: Field[Any], value: Any, fault: str) -> Any:
    least, most = key.metadata.get("range", (0, _MOST))
    if get_origin(key.type) is Literal:
        valid, wanted = value in get_args(key.type), " or ".join(f'"{v}"' for v in get_args(key.type))
    elif get_origin(key.type) is tuple:
        value = value if type(value) is list else [value]
        valid, wanted = all(type(item) is str and item for item in value), "a list of paths or patterns"
    elif key.type is int:
        valid = type(value) is int and least <= value <= most
        wanted = f"a whole number from {least:,} to {most:,}"
    elif key.type is float:
        valid = type(value) in (int, float) and least <= value <= most
        value, wanted = float(value) if valid else value, f"a number from {least:,} to {most:,}"
    else:
        valid, wanted = type(value) is key.type, "true or false" if key.type is bool else "a string"
    if not valid:
        raise KpError(f"{fault}; set it to {wanted}.")
    return value
