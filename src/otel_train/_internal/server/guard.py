"""Who may see the pages. They show host names, paths and hyperparameters."""

from __future__ import annotations

import ipaddress
import secrets
import socket
from urllib.parse import urlencode, urlsplit

from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

_TOKEN_BYTES = 24


class Guard:
    def __init__(self, given_host: str, address: str, port: int, wants_token: bool) -> None:
        self.is_local = ipaddress.ip_address(address).is_loopback
        self.token = secrets.token_urlsafe(_TOKEN_BYTES) if wants_token or not self.is_local else None
        self._names = {"localhost", given_host.lower()}
        if not self.is_local:
            self._names |= {each.lower() for each in (socket.gethostname(), socket.getfqdn())}
        self._cookie = f"otel-train-{port}"  # a browser does not keep cookies apart by port

    def admit(self, request: Request) -> Response | None:
        """Raises if the request is refused. Gives a redirect that moves a token from the address into a cookie."""
        if not self._is_ours(request.headers.get("Host", "")):
            raise Forbidden("This server does not answer to that host name. Use the address that it printed.")
        if self.token is None:
            return None
        if self._is_token(request.args.get("token")):
            rest = [each for each in request.args.items(multi=True) if each[0] != "token"]
            page = request.path.rpartition("/")[2]
            moved = redirect(f"./{page if page.isalpha() else ''}{'?' * bool(rest)}{urlencode(rest)}", 303)
            moved.set_cookie(self._cookie, self.token, httponly=True, samesite="Lax")
            return moved
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self._is_token(request.cookies.get(self._cookie)) or self._is_token(bearer):
            return None
        raise Unauthorized("This server needs a token. Open the address that otel-train serve printed.")

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest(ascii(given), ascii(self.token))

    def _is_ours(self, header: str) -> bool:
        """Another name may be a web site's that now leads here. Any port will do, as a tunnel has its own."""
        try:
            parts = urlsplit(f"//{header}")
            if parts.netloc != header or "@" in header or parts.hostname is None or parts.port == 0:
                return False
            name = parts.hostname.removesuffix(".")
            return name in self._names or ipaddress.ip_address(name).is_loopback or not self.is_local
        except ValueError:
            return False
