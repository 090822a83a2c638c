"""Text on either side of the model: tokenizer, chat templates, reasoning, tool calls, grammars."""
