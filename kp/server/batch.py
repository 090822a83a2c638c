"""The server's protocols without HTTP, for the rows of a batch file."""

from typing import TYPE_CHECKING, Any

from kp.errors import KpError
from kp.server.call import Call
from kp.server.chat import ChatCall
from kp.server.completions import CompletionsCall
from kp.server.messages import MessagesCall
from kp.server.responses import ResponsesCall

if TYPE_CHECKING:
    from kp.llm import LLM

CALLS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionsCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
}


def parse(llm: LLM, url: Any, body: Any) -> Call:
    """Run the call's `requests`, and its `response` turns their completions into the reply's body."""
    if not isinstance(url, str) or url not in CALLS:
        raise KpError(f"url is {url!r}; give one of {', '.join(CALLS)}.")
    call = CALLS[url](llm, body)
    if call.stream:
        raise KpError("stream is true, and a batch cannot stream; leave it out.")
    return call
