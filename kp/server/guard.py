"""Who may call: the key, and the checks that keep other sites' pages out."""

import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers

from kp.server.settings import HttpError, Settings


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key
        self._origins = settings.origins
        names = ("localhost", socket.gethostname(), settings.host, *settings.host_names)
        self._host_names = {name.lower() for name in names}

    def check_site(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # A site can point its own name at this address, and is then the same origin. It cannot know a key.
        name = re.sub(r":\d*$", "", host).strip("[]")
        if not (self._key or name in self._host_names or _is_address(name)):
            raise HttpError(
                403, f"this server does not go by the name {name!r}; start it with --allow-host or --api-key."
            )
        allowed = (None, f"http://{host}", f"https://{host}", *self._origins)
        if origin not in allowed and "*" not in self._origins:
            raise HttpError(
                403, f"pages of {origin!r} may not call this server; start it with --allow-origin."
            )

    def check_key(self, headers: Headers) -> None:
        if not self._key:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode(), self._key.encode()) for key in offered):
            raise HttpError(
                401, "the API key is missing or wrong; send it as a Bearer token or as x-api-key."
            )


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
