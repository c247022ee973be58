"""Gives our channel to the gRPC exporters that `opentelemetry-instrument` or this package makes: `patches.GRPC`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from wrapt import register_post_import_hook

_MODULE = "opentelemetry.exporter.otlp.proto.grpc.exporter"


class _Unopened:
    """What an exporter's constructor gets in place of a native channel."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def unary_unary(self, *_: Any, **__: Any) -> None: ...

    def close(self) -> None: ...


@contextlib.contextmanager
def made_with_our_channel() -> Iterator[None]:
    """For the exporters that are made inside. Those that the script makes are left alone."""
    with contextlib.ExitStack() as undoing:
        inside = [True]
        undoing.callback(inside.clear)  # an import hook can't be withdrawn

        def replace(owner: Any, name: str, value: Any) -> None:
            undoing.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        def follow(module: Any) -> None:
            if not inside or _has_credentials_of_its_own():
                return
            construct = module.OTLPExporterMixin.__init__

            def __init__(exporter: Any, *args: Any, **kwargs: Any) -> None:
                construct(exporter, *args, **kwargs)
                give_our_channel([exporter], will_export=False)

            replace(module.OTLPExporterMixin, "__init__", __init__)
            replace(module, "insecure_channel", _Unopened)
            replace(module, "secure_channel", _Unopened)

        register_post_import_hook(follow, _MODULE)
        yield


def give_our_channel(parts: Iterable[Any], will_export: bool) -> None:
    """To the gRPC exporters among them. Closing the last native channel stops the library."""
    kind = getattr(sys.modules.get(_MODULE), "OTLPExporterMixin", ())
    for exporter in parts:
        if isinstance(exporter, kind) and not _has_credentials_of_its_own():
            from otel_train._internal.compat.grpc_export.channel import Channel

            if not isinstance(exporter._channel, Channel):
                exporter._channel.close()
                exporter._channel = Channel(exporter)
                exporter._client = type(exporter._client)(exporter._channel)
                exporter._initialize_channel_and_stub = lambda: None  # ours connects again by itself
            if will_export:
                exporter._channel.prepare()


def _has_credentials_of_its_own() -> bool:
    """Those of a plug-in, such as Google Cloud's, are objects that only the native library can use."""
    return any(name.endswith("_CREDENTIAL_PROVIDER") and "OTLP_GRPC" in name for name in os.environ)
