"""Imports its arguments once, and forks for each script that `scripts.py` asks for. Its stdin is a socket."""

import builtins
import gc
import importlib
import importlib.machinery
import importlib.util
import json
import os
import socket
import sys
import types

LAUNCHER = "opentelemetry.instrumentation.auto_instrumentation"
SIGNALS = "trace", "metric"
SDK = ["opentelemetry.sdk._configuration", *(f"opentelemetry.exporter.otlp.proto.grpc.{s}_exporter" for s in SIGNALS)]


def serve():
    """Returns only in a script's process, with the request for it."""
    requests = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(requests, 1, 4))[0]:
        *streams, reply = received[1]
        if keeper := os.fork():
            os.waitpid(keeper, 0)
            for descriptor in received[1]:
                os.close(descriptor)
            continue
        if os.fork():
            os._exit(0)
        requests.close()
        with socket.socket(fileno=reply) as answers, answers.makefile() as asked:
            request = json.loads(asked.readline())
            if not (script := os.fork()):
                os.setsid()
                answers.sendall(b"%d\n" % os.getpid())
                for number, descriptor in enumerate(streams):
                    os.dup2(descriptor, number)
                    os.close(descriptor)
                return request
            try:
                for descriptor in streams:
                    os.close(descriptor)
                answers.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(script, 0)[1]))
            finally:
                os._exit(0)
    os._exit(0)


def become(arguments, folder, variables, instrumented):
    """What the interpreter and `opentelemetry-instrument` do before a script's first line. Gives its module."""
    os.chdir(folder)
    paths = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    if instrumented:
        paths[:0] = importlib.util.find_spec(LAUNCHER).submodule_search_locations[0], folder
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0], sys.argv = paths, arguments
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if instrumented:
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("otel_train._internal.compat.sdk_start")  # as `otel_train.pth` does
        importlib.import_module("sitecustomize")
    sys.path.insert(0, os.path.dirname(arguments[0]))
    main.__file__, main.__builtins__ = arguments[0], builtins
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", arguments[0])
    return main


this = sys.modules["__main__"]  # kept alive, once the script has taken its place
del sys.path[0]
for name in *sys.argv[1:], *SDK, "opentelemetry.instrumentation.instrumentor":
    importlib.import_module(name)
gc.collect()
gc.freeze()  # or each script would copy every page at its exit
script = become(**serve())
exec(compile(script.__loader__.get_source("__main__"), script.__file__, "exec"), vars(script))
