"""Opens a socket to a gRPC target, as the native library would: by TCP or a Unix socket, with TLS and a proxy."""

from __future__ import annotations

import base64
import contextlib
import functools
import ipaddress
import os
import socket
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

from otel_train._internal.schema.settings import otlp_variable

if TYPE_CHECKING:
    import ssl

_DEFAULT_PORT = 443


class Endpoint:
    def __init__(self, target: str, is_secure: bool, signal: str) -> None:
        self._is_secure, self._signal = is_secure, signal
        scheme, _, rest = target.partition(":")
        self._path = rest.removeprefix("//") if scheme == "unix" else None
        is_resolver = scheme in ("dns", "ipv4", "ipv6") and not rest.isdecimal()
        self._authority = "localhost" if self._path else rest.lstrip("/").partition(",")[0] if is_resolver else target

    def headers_for(self, method: str) -> list[tuple[str, str]]:
        scheme = "https" if self._is_secure else "http"
        return [(":method", "POST"), (":scheme", scheme), (":path", method), (":authority", self._authority)]

    def prepare(self) -> None:
        if self._is_secure:
            with contextlib.suppress(OSError):  # the first export will say so
                _ = self._tls

    def connect(self, seconds: float) -> socket.socket:
        address = urlsplit(f"//{self._authority}")
        host, port = address.hostname or "localhost", address.port or _DEFAULT_PORT
        with contextlib.ExitStack() as unless_open:
            if self._path is not None:
                opened = unless_open.enter_context(socket.socket(socket.AF_UNIX))
                opened.settimeout(seconds)
                opened.connect(self._path)
            else:
                proxy = _proxy_for(host)
                opened = (
                    _tunnel(proxy, host, port, seconds) if proxy else socket.create_connection((host, port), seconds)
                )
                unless_open.enter_context(opened).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._is_secure:
                opened = self._tls.wrap_socket(opened, server_hostname=host)
            unless_open.pop_all()
        return opened

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        import ssl

        import certifi

        authority, certificate, key = (
            otlp_variable(os.environ, self._signal, name) or None
            for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
        )
        authority = authority or os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(authority or certifi.where())  # a container may have no roots of its own
        if not authority:
            context.load_default_certs()
        if certificate:
            context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask at the terminal
        context.set_alpn_protocols(["h2"])
        return context


def _proxy_for(host: str) -> SplitResult | None:
    """By gRPC's own variables, which are all in lower case."""
    proxy = _first_set("grpc_proxy", "https_proxy", "http_proxy")
    for direct in map(str.strip, _first_set("no_grpc_proxy", "no_proxy").split(",")):
        with contextlib.suppress(ValueError):  # either is a name
            if ipaddress.ip_address(host) in ipaddress.ip_network(direct, strict=False):
                return None
        if direct and host.endswith(direct.lower()):
            return None
    return urlsplit(proxy) if proxy.startswith("http://") else None


def _first_set(*names: str) -> str:
    return next((os.environ[name] for name in names if name in os.environ), "")


def _tunnel(proxy: SplitResult, host: str, port: int, seconds: float) -> socket.socket:
    import http.client

    login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password}").encode()).decode()
    with contextlib.closing(http.client.HTTPConnection(proxy.hostname or "", proxy.port, seconds)) as client:
        client.set_tunnel(host, port, {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {})
        try:
            client.connect()
        except http.client.HTTPException as error:
            raise ConnectionError(f"the proxy failed: {type(error).__name__}") from None
        opened: socket.socket = client.sock
        client.sock = None
        return opened
