"""The text side of an LLM with no model behind it, and samples of every format of tool calls."""

import functools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers

from kp.checkpoint.config import Config
from kp.prepare import Preparer
from kp.reply import Reply
from kp.text import formats
from kp.text.tokenizer import Tokenizer
from kp.text.tools import Tools


def tool(name, schema, **more):
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": schema, **more},
    }


FIND = {
    "type": "object",
    "properties": {"q": {"type": "string"}, "n": {"type": "integer"}, "tags": {"type": "array"}},
    "required": ["q"],
}
TOOLS = [tool("find", FIND), tool("find.all", {"type": "object", "properties": {}})]
QUESTION = [{"role": "user", "content": "Hi"}]
CALLS = [("find", {"q": 'a "b" }\n<中\\', "n": 3, "tags": ["x", {"y": None}]}), ("find.all", {})]
_Q, _TAGS, _JSON = CALLS[0][1]["q"], '["x", {"y": null}]', json.dumps(CALLS[0][1], ensure_ascii=False)

# CALLS as each family writes them.
SAMPLES = {
    "DEEPSEEK_V3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n```json\n"
    f"{_JSON}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>find.all\n"
    "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DEEPSEEK_V31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>find.all<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DEEPSEEK_V32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="find">\n'
    f'<｜DSML｜parameter name="q" string="true">{_Q}</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="n" string="false">3</｜DSML｜parameter>\n'
    f'<｜DSML｜parameter name="tags" string="false">{_TAGS}</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="find.all">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "KIMI": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>"
    f"{_JSON}<|tool_call_end|><|tool_call_begin|>functions.find.all:1<|tool_call_argument_begin|>{{}}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "GLM_45": f"<tool_call>find\n<arg_key>q</arg_key>\n<arg_value>{_Q}</arg_value>\n<arg_key>n</arg_key>\n"
    f"<arg_value>3</arg_value>\n<arg_key>tags</arg_key>\n<arg_value>{_TAGS}</arg_value>\n</tool_call>\n"
    "<tool_call>find.all\n</tool_call>",
    "GLM_47": f"<tool_call>find<arg_key>q</arg_key><arg_value>{_Q}</arg_value><arg_key>n</arg_key>"
    f"<arg_value>3</arg_value><arg_key>tags</arg_key><arg_value>{_TAGS}</arg_value></tool_call>"
    "<tool_call>find.all</tool_call>",
    "QWEN_CODER": f"<tool_call>\n<function=find>\n<parameter=q>\n{_Q}\n</parameter>\n<parameter=n>\n3\n"
    f"</parameter>\n<parameter=tags>\n{_TAGS}\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=find.all>\n</function>\n</tool_call>",
    "QWEN": f'<tool_call>\n{{"name": "find", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "find.all", "arguments": {}}\n</tool_call>',
    "GRANITE": f'<|tool_call|>[{{"name": "find", "arguments": {_JSON}}}, '
    '{"name": "find.all", "arguments": {}}]',
    "LLAMA_3": f'{{"name": "find", "parameters": {_JSON}}}',
}
MARKERS = [
    "<think>",
    "</think>",
    "｜DSML｜",
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "<|python_tag|>",
]
MARKERS += ["<｜tool▁sep｜>", "<｜tool▁call▁begin｜>", "<|tool_call_end|>", "<arg_value>", "</arg_value>"]
PLAIN = ['{"', '": "', '"}', ">\n", "\n\n", ', "', "find", "k>\n{"]  # tokens that span the parts of a format
PLAIN += ["\n</parameter>", "</｜DSML｜parameter>"]


def calls_of(name):
    return CALLS[:1] if name == "LLAMA_3" else CALLS


def parsed(completion):
    calls = (call["function"] for call in completion.tool_calls)
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def write_tokenizer(folder, name, ending="assistant:"):
    """Bytes, then the end token, special markers and PLAIN, with a template that is of this format."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>", "<pad>", *MARKERS])
    backend.add_tokens(PLAIN)
    backend.save(str(folder / "tokenizer.json"))
    signs = " ".join(getattr(formats, name).signs)
    template = f"{{# {signs} </think> #}}{{% for m in messages %}}{{{{ m.content }}}};{{% endfor %}}{ending}"
    config = {"eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


class Scripted:
    def __init__(self, folder, vocab_size=301):
        self.tokenizer, self.vocab_size = Tokenizer.load(folder), vocab_size
        sizes = SimpleNamespace(vocab_size=vocab_size, max_context=10**6, cache_tokens=10**6)
        sizes.design = SimpleNamespace(capacity=SimpleNamespace(threads=2))
        self.preparer = Preparer(Config({"max_position_embeddings": 10**6}), self.tokenizer, sizes)

    def prepare(self, params=None, tools=TOOLS, choice="auto", parallel=True):
        return self.preparer.conversation(QUESTION, params, Tools.check(tools, choice, parallel), None)

    def run(self, request, choose, stream=True):
        """The pieces of an answer whose every token is choose(allowed), where allowed may be None for all."""
        pieces, errors = [], []
        sequence = Reply(self.preparer, request, pieces.append, errors.append, stream).sequence
        over = False
        while not over:
            allowed = None
            for mask in sequence.sampling().masks:
                allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: self.vocab_size]
            over = sequence.accept({"tokens": np.int32([[choose(allowed)]])}, 0, 1)
            if sequence.guide and not over:
                [masks] = Reply.masks([sequence.guide])
                sequence.restrict(masks)
                over = not masks
        sequence.on_end()
        if errors:
            raise errors[0]
        return pieces

    def say(self, request, said, stream=True):
        """The pieces when a model says this text, or these tokens, and ends its turn."""
        tokens = self.tokenizer.encode(said) if isinstance(said, str) else said
        script = iter([*tokens, self.tokenizer.eos_token_id])

        def choose(allowed):
            token = next(script)
            if allowed is not None and not allowed[token]:
                raise Forbidden(self.tokenizer.decode([token, *script], False))
            return token

        return self.run(request, choose, stream)

    def answer(self, said, *arguments, **options):
        return self.say(self.prepare(*arguments, **options), said)[-1].completion


@functools.cache
def model(name, ending="assistant:"):
    """One whose calls are in this format, and whose prompts end so."""
    with tempfile.TemporaryDirectory() as folder:
        return Scripted(write_tokenizer(Path(folder), name, ending))


class Forbidden(Exception):
    """A grammar does not allow what the script says next."""
