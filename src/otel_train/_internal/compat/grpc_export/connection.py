"""One HTTP/2 connection, for one request at a time. Every failure is an `OSError`."""

from __future__ import annotations

import contextlib
import encodings.idna  # noqa: F401  # a socket would import it as it first looks up a name
import http.client  # noqa: F401  # for a proxy
import logging
import socket
import ssl
import threading
import time
from collections.abc import Iterator

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

_READ_BYTES = 2**16


class _Thread(threading.local):
    is_exporting = False


_thread = _Thread()
# At DEBUG they would write each header, with the collector's credentials, to the script's log.
for _name in "hpack.hpack", "hpack.table":
    logging.getLogger(_name).addFilter(lambda _: not _thread.is_exporting)


class Connection:
    def __init__(self, opened: socket.socket, deadline: float) -> None:
        """Waits for the server's greeting. Until that has come, giving up can't make a request arrive twice."""
        self._socket = opened
        self._protocol = H2Connection(H2Configuration(header_encoding="latin-1"))
        try:
            with _speaking():
                self._protocol.initiate_connection()
                while not any(isinstance(each, events.RemoteSettingsChanged) for each in self._talk(deadline)):
                    pass
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Sends nothing, so a forked child can close its copy."""
        with contextlib.suppress(OSError):
            self._socket.close()

    def is_usable(self) -> bool:
        """False if the server has hung up, or said that it will, since the last answer."""
        try:
            with _speaking():
                self._socket.setblocking(False)
                while True:
                    self._receive()
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)

    def exchange(self, headers: list[tuple[str, str]], body: bytes, deadline: float) -> dict[str, str]:
        """The answer's headers and trailers."""
        protocol, unsent, answer = self._protocol, memoryview(body), dict[str, str]()
        with _speaking():
            protocol.send_headers(stream := protocol.get_next_available_stream_id(), headers)
            while True:
                while unsent and (room := protocol.local_flow_control_window(stream)) > 0:
                    size = min(room, protocol.max_outbound_frame_size)
                    protocol.send_data(stream, bytes(unsent[:size]), end_stream=size >= len(unsent))
                    unsent = unsent[size:]
                for event in self._talk(deadline):
                    if getattr(event, "stream_id", None) != stream:
                        continue
                    if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                        answer |= {str(name): str(value) for name, value in event.headers}
                    elif isinstance(event, events.StreamEnded):
                        if unsent:  # it has refused the request by its headers
                            self.close()
                        return answer
                    elif isinstance(event, events.StreamReset):
                        raise ConnectionResetError("the server cancelled the request")

    def _talk(self, deadline: float) -> list[events.Event]:
        """Send what is ready, and wait for more from the server."""
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)
        self._socket.sendall(self._protocol.data_to_send())
        return self._receive()

    def _receive(self) -> list[events.Event]:
        if not (data := self._socket.recv(_READ_BYTES)):
            raise ConnectionResetError("the server has closed the connection")
        found = self._protocol.receive_data(data)
        for event in found:
            if isinstance(event, events.DataReceived):
                self._protocol.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, events.ConnectionTerminated):
                self.close()  # so whatever still needs it fails
        return found


@contextlib.contextmanager
def _speaking() -> Iterator[None]:
    _thread.is_exporting = True
    try:
        yield
    except H2Error as error:  # its text may quote a header
        raise ConnectionError(f"the server does not speak gRPC, or a header is bad ({type(error).__name__})") from None
    finally:
        _thread.is_exporting = False
