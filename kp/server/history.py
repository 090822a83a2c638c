"""The conversations that `previous_response_id` can continue."""

import json
import threading
from collections import OrderedDict

from kp.errors import KpError
from kp.server.wire import Json, dumps

MAX_HISTORY_BYTES = 64 * 2**20
_ENTRY_BYTES = 256  # about what an id and its slot take


class History:
    """Holds the newest, in memory. Threads may share it."""

    def __init__(self, capacity_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._conversations: OrderedDict[str, str] = OrderedDict()  # oldest first
        self._free_bytes = capacity_bytes
        self._lock = threading.Lock()

    def keep(self, response_id: str, messages: list[Json]) -> None:
        packed = dumps(messages)
        with self._lock:
            self._conversations[response_id] = packed
            self._free_bytes -= len(packed) + _ENTRY_BYTES
            while self._free_bytes < 0:
                _, oldest = self._conversations.popitem(last=False)
                self._free_bytes += len(oldest) + _ENTRY_BYTES

    def recall(self, response_id: str) -> list[Json]:
        if (packed := self._conversations.get(response_id)) is None:
            raise KpError(
                f"previous_response_id {response_id!r} is not stored here, or no longer; "
                "send the whole conversation as input."
            )
        messages: list[Json] = json.loads(packed)
        return messages
