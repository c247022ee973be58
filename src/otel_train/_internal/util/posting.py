"""One HTTP POST to an address that the user has given."""

from __future__ import annotations

import base64
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from otel_train._internal.version import __version__

RETRYABLE = 429, 502, 503, 504


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Following a redirect would drop the body, and send the credentials to another address."""


def post(address: str, body: bytes, headers: Mapping[str, str], timeout: float) -> None:
    """Raises what `urllib` does."""
    url, headers = urlsplit(address), {"user-agent": f"otel-train/{__version__}", **headers}  # Discord refuses Python's
    if url.username is not None:
        secret = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["authorization"] = f"Basic {base64.b64encode(secret).decode()}"
    request = urllib.request.Request(url._replace(netloc=url.netloc.rpartition("@")[2]).geturl(), body, headers)
    urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout).close()
