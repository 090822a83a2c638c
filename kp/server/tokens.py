"""The endpoints that need only the tokenizer."""

from numbers import Integral
from typing import TYPE_CHECKING

from kp.request import check_number
from kp.server.chat import read_chat
from kp.server.fields import Fields
from kp.server.messages import read_conversation
from kp.server.wire import Json
from kp.text.tools import Tools

if TYPE_CHECKING:
    from kp.llm import LLM


def tokenize(llm: LLM, body: Fields) -> Json:
    """The text is `prompt`, as in vLLM, or `content`, as in llama.cpp."""
    body.refuse({"with_pieces": False, "return_token_strs": False, "parse_special": True})
    body.refuse({"add_generation_prompt": True, "continue_final_message": False, "chat_template": None})
    if body.raw("messages") is not None:
        tokens = _encode_chat(llm, *read_chat(body))
    elif (text := body.get("content", str)) is not None:
        tokens = llm.tokenizer.encode(text, body.get("add_special", bool, False))
    else:
        tokens = llm.tokenizer.encode(body.need("prompt", str), body.get("add_special_tokens", bool, True))
    body.finish({"model"})
    return {"tokens": tokens, "count": len(tokens), "max_model_len": llm.max_context}


def detokenize(llm: LLM, body: Fields) -> Json:
    tokens = body.need("tokens", list)
    for token in tokens:
        check_number("a token id in tokens", token, Integral, 0, llm.vocab_size - 1)
    text = llm.tokenizer.decode(tokens, body.get("skip_special_tokens", bool, False))
    body.finish({"model"})
    return {"prompt": text, "content": text}


def count(llm: LLM, body: Fields) -> Json:
    return {"input_tokens": len(_encode_chat(llm, *read_conversation(llm, body)))}


def _encode_chat(llm: LLM, messages: list[Json], options: Json) -> list[int]:
    """Unlike `LLM.prepare`, it takes a conversation that is too long: clients count to shorten one."""
    tools = Tools.check(options["tools"], options["tool_choice"], options["parallel_tool_calls"])
    text = llm.tokenizer.chat.render(messages, tools, options["template_options"])
    return llm.tokenizer.encode(text, add_special_tokens=False)
