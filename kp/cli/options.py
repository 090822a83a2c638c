"""The flags that commands share, each declared once.

A command takes a whole group by naming its dataclass as a parameter's type:

    def plan(model: ModelOptions, hosts: int = 1, as_json: JsonFlag = False) -> None: ...
"""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kp.checkpoint.files import read_json
from kp.engine.options import CacheFormat, Drafts, Options, PlacementChoice, host_names
from kp.errors import KpError
from kp.ops import Precision
from kp.request import SamplingParams
lazy from kp.checkpoint.hub import locate
lazy from kp.llm import LLM
lazy from kp.text.vocabulary import find_file

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_MODEL_HELP = "A Hugging Face name (owner/model) or folder, or a folder from `kp convert`."

JsonFlag = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
SystemFlag = Annotated[str | None, Option(help="The system message.")]


def _model(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel="Model (what is unset is chosen for you)", **settings)


def _sampling(text: str, *names: str, **settings: Any) -> Any:
    return Option(
        *names, help=text, rich_help_panel="Sampling (what is unset comes from the model)", **settings
    )


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `LLM`, under the same names."""

    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
    weights: Annotated[Precision | None, _model("The weights' format.")] = None
    workers: Annotated[int | None, _model("Worker processes; one a NUMA node is best.")] = None
    threads: Annotated[int | None, _model("Threads, over all workers.")] = None
    kv: Annotated[CacheFormat | None, _model("The cache's format.")] = None
    max_context: Annotated[int | None, _model("Most tokens in one request, answer included.")] = None
    cache_tokens: Annotated[int | None, _model("Tokens that the cache holds, over all requests.")] = None
    prefix_cache: Annotated[bool, _model("Reuse what earlier prompts computed.")] = True
    speculate: Annotated[Drafts, _model("Where guessed tokens come from; answers are the same.")] = "auto"
    placement: Annotated[PlacementChoice, _model("How workers share experts.")] = "auto"
    hosts: Annotated[
        str | None,
        _model("Run across these machines, an MPI rank each.", metavar="A,B,...", envvar="KP_HOSTS"),
    ] = None
    expert_load: Annotated[Path | None, _model("Place experts by this recorded load.")] = None
    expert_copies: Annotated[int | None, _model("Most extra copies of hot experts, in each layer.")] = None
    record_load: Annotated[Path | None, _model("Add to this file how often each expert is chosen.")] = None

    @property
    def host_count(self) -> int:
        return 1 if self.hosts is None else len(host_names(self.hosts))

    def load(self, **overrides: Any) -> LLM:
        return LLM(**asdict(self) | overrides)

    def memory_options(self) -> Options:
        return Options(**{f.name: getattr(self, f.name) for f in fields(Options) if f.name in vars(self)})

    def require_tokenizer(self) -> Path:
        """The model's folder. Refuses a model that cannot take text, before any weights are fetched."""
        folder = locate(self.model)
        if not find_file(folder):
            raise KpError(f"{self.model} has no tokenizer.json, so it cannot take text; add that file.")
        return folder


@dataclass(frozen=True)
class DefaultModelOptions(ModelOptions):
    """For a command whose MODEL may be left out."""

    model: Annotated[str, Argument(metavar="MODEL", envvar="MODEL_PATH", help=_MODEL_HELP)] = DEFAULT_MODEL


@dataclass(frozen=True)
class SamplingOptions:
    """The fields of `SamplingParams`, which checks them."""

    max_tokens: Annotated[int | None, _sampling("Most tokens in an answer; unset, the context's rest.")] = (
        None
    )
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, _sampling("Keep this many tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens, up to this probability.")] = None
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Above 1, avoid tokens seen so far.")] = None
    presence_penalty: Annotated[float, _sampling("Taken from the logit of a token already said.")] = 0.0
    frequency_penalty: Annotated[float, _sampling("The same, for each time that it was said.")] = 0.0
    logit_bias: Annotated[list[str] | None, _sampling("Add to a logit; repeatable.", metavar="ID=BIAS")] = (
        None
    )
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, _sampling("End the answer at this text; repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, _sampling("End it at this token; repeatable.")] = None
    thinking_token_budget: Annotated[int | None, _sampling("Most tokens of reasoning.")] = None
    ignore_eos: Annotated[bool, _sampling("Go on past the model's end token.", "--ignore-eos")] = False
    skip_special_tokens: Annotated[bool, _sampling("Leave special tokens out of the text.")] = True
    json_schema: Annotated[Path | None, _sampling("Answer in JSON that fits it.", metavar="FILE")] = None
    regex: Annotated[str | None, _sampling("Answer with a text that matches it.")] = None

    def params(self, **overrides: Any) -> SamplingParams:
        try:
            bias = {
                int(token): float(add) for token, add in (pair.split("=") for pair in self.logit_bias or ())
            }
        except ValueError:
            raise KpError("--logit-bias takes a token id and a number, such as 42=-1.5.") from None
        schema = self.json_schema and read_json(self.json_schema)
        values: dict[str, Any] = asdict(self) | {"logit_bias": bias or None, "json_schema": schema}
        return SamplingParams(**values | overrides)


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter, and hand the command the dataclass."""
    flat: list[inspect.Parameter] = []
    groups: dict[str, Callable[..., object]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        group = parameter.annotation
        if isinstance(group, type) and is_dataclass(group):
            groups[name] = group
            flat += inspect.signature(group).parameters.values()
        else:
            flat.append(parameter)

    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{field: values.pop(field) for field in inspect.signature(group).parameters}
            )
        command(**values)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat])
    vars(expanded)["__signature__"] = signature
    expanded.__doc__ = command.__doc__
    return expanded
