"""The `serve` command."""

from __future__ import annotations

import errno
import ipaddress
import logging
import socket
from argparse import Namespace

import waitress
from werkzeug.wrappers import Request

from otel_train._internal.records.lines import RecordError
from otel_train._internal.reports.text import escaped, tell
from otel_train._internal.server.application import Application
from otel_train._internal.server.guard import Guard
from otel_train._internal.server.library import Library
from otel_train._internal.server.pages import Pages

_PORTS = range(6116, 6136)
_FIRST_LOOK_SECONDS, _FIRST_READING_SECONDS = 2.0, 5.0  # what takes longer goes on while the pages are served
_MAX_REQUEST_BYTES = 2**16


def serve(options: Namespace) -> int:
    if not options.dir.is_dir():
        raise RecordError(f"{options.dir} is not a folder; name the folder to search with --dir")
    with _bound(options.host, options.port) as listener:
        address, port = listener.getsockname()[:2]
        guard, library = Guard(options.host, address, port, options.token), Library(options.dir)
        library.looking.bring_up_to_date(_FIRST_LOOK_SECONDS)
        library.judging.bring_up_to_date(_FIRST_READING_SECONDS)
        try:
            listener.listen()
        except OSError:  # another server was started at the same moment
            raise RecordError(f"port {port} is in use; name another with --port") from None
        logging.getLogger("waitress").setLevel(logging.ERROR)
        server = waitress.create_server(
            Request.application(Application(Pages(library), guard).answer),
            sockets=[listener],
            threads=8,
            ident="otel-train",
            asyncore_use_poll=True,
            max_request_body_size=_MAX_REQUEST_BYTES,
            outbuf_overflow=2**30,  # or a large answer would go through a temporary file
        )
        name = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else address
        url = f"http://{f'[{name}]' if ':' in name else name}:{port}/{f'?token={guard.token}' * bool(guard.token)}"
        print(escaped(f"Serving the runs under {library.top} at {url}"), flush=True)
        if guard.is_local:
            tunnel = f"ssh -L {port}:{f'[{address}]' if ':' in address else address}:{port} {socket.gethostname()}"
            tell(f"from another machine, run `{tunnel}` and open that address there. Ctrl-C stops the server")
        else:
            tell("the pages and the token are not encrypted; on a network that you don't trust, use SSH instead")
        server.run()
    return 0


def _bound(host: str, port: int | None) -> socket.socket:
    try:
        family, *_, (address, *_) = min(
            socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda each: each[0]
        )
    except (OSError, UnicodeError):
        raise RecordError(f"--host {host!r} is no address, and no name that can be found") from None
    for each in _PORTS if port is None else [port]:
        listener = socket.socket(family)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, each))
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE:
                raise RecordError(f"can't listen on {host}, port {each}: {error.strerror}") from None
        else:
            return listener
    raise RecordError(f"port {each} is in use; name another with --port")
