"""Signals, descriptors, forks and threads."""

import signal

from support.programs import Program

_GEVENT = "from gevent import monkey; monkey.patch_all()\n"
# Importing PyTorch starts a subprocess, in which gevent would complain of the threads that the SDK starts again.
_PATCH_BEFORE_THE_SDK = {"OTEL_PYTHON_AUTO_INSTRUMENTATION_EXPERIMENTAL_GEVENT_PATCH": "patch_all"}

PROGRAMS = {
    "a queue that a prefetch thread fills, with timeouts and a misuse": Program(
        """
        import queue, threading, traceback
        batches = queue.Queue(1)
        threading.Thread(target=lambda: list(map(batches.put, DataLoader(torch.ones(12, 4), 2)))).start()
        for _ in range(6):
            model(batches.get(timeout=60)).sum().backward()
            optimizer.step()
        for fail in lambda: batches.get(timeout=0.01), batches.not_empty.wait, batches.not_empty.notify:
            try:
                fail()
            except (queue.Empty, RuntimeError) as error:  # Python 3.10 keeps the frame that raises it again
                print(traceback.format_exc() if sys.version_info >= (3, 11) else repr(error))
        """
    ),
    "a condition with no hash, beside a prefetch thread": Program(
        """
        import dataclasses, threading
        @dataclasses.dataclass
        class Gate(threading.Condition):
            def __post_init__(self):
                super().__init__()
        def read():
            list(DataLoader(torch.ones(8, 4), 2))
            with gate:
                gate.notify()
        train()
        with (gate := Gate()):
            threading.Thread(target=read).start()
            print(gate.wait(60), gate.wait(0.01))
        """
    ),
    "a handler for children, and a wait for any, in a git repository": Program(
        """
        import subprocess
        subprocess.run(["git", "init", "-q", "."], check=True)
        ended = []
        signal.signal(signal.SIGCHLD, lambda *_: ended.append(1))
        train()
        try:
            print(os.wait())
        except ChildProcessError:
            print("no child", ended)
        subprocess.run(["git", "status"], capture_output=True)
        print(ended)
        """
    ),
    "SystemExit as an object": Program(
        """
        import copy, pickle
        class Done(SystemExit):
            def __init__(self):
                self.code = 7
        train()
        error = SystemExit(2)
        error.code += 1
        print(error.code, pickle.loads(pickle.dumps(error)).code, copy.copy(Done()).code, SystemExit.code.__doc__)
        del error.code
        print(error.code, flush=True)
        raise Done
        """,
        code=7,
    ),
    "gRPC in forked loader workers, after an export": Program(
        """
        import subprocess, threading
        serve = (
            "import concurrent.futures as f, grpc, sys; echo = grpc.unary_unary_rpc_method_handler(lambda x, _: x);"
            "s = grpc.server(f.ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler('a', {'b': echo})]);"
            "print(s.add_insecure_port('127.0.0.1:0'), flush=True); s.start(); sys.stdin.read(); s.stop(60).wait()"
        )
        server = subprocess.Popen([sys.executable, "-I", "-c", serve], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        port = int(server.stdout.readline())
        def fetch(rows):
            import grpc
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                return len(channel.unary_unary("/a/b")(bytes(rows), timeout=60))
        train()
        from opentelemetry import metrics
        getattr(metrics.get_meter_provider(), "force_flush", int)()
        warnings.simplefilter("ignore")
        print(sum(DataLoader(range(40), 4, num_workers=2, collate_fn=fetch, multiprocessing_context="fork")))
        server.communicate()
        """
    ),
    "Ctrl-C during a garbage collection": Program(
        """
        import ctypes, functools, gc
        class Cycle:
            __del__ = staticmethod(functools.partial(getattr(ctypes.PyDLL(None), "raise"), signal.SIGINT))
        train()
        gc.collect()
        cycle = Cycle()
        cycle.itself = cycle
        try:
            del cycle
            gc.collect()
            time.sleep(1)
        except KeyboardInterrupt:
            print("interrupted")
        train()
        """
    ),
    "faulthandler, turned on and off after the first steps": Program(
        """
        import faulthandler
        train()
        print(faulthandler.is_enabled(), faulthandler.disable())
        faulthandler.enable()
        print(faulthandler.is_enabled(), faulthandler.disable(), faulthandler.is_enabled())
        """
    ),
    "DDP, compiled and not, beside collectives and a Work of the script's own": Program(
        """
        from torch import distributed
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        plain, model = model, nn.parallel.DistributedDataParallel(model)
        train(9)
        loss = model(torch.ones(2, 4)).sum()
        with model.no_sync():
            again = model(torch.ones(2, 4)).sum()
            again.backward(retain_graph=True), again.backward()
        graphs = []
        model = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        train()
        class Done(distributed.Work):
            def wait(self, timeout=None):
                return "done"
        total = loss.detach()
        print(len(graphs), distributed.all_reduce(total, async_op=True).wait(), Done().wait())
        distributed.destroy_process_group()
        """,
        variables={"GLOO_SOCKET_IFNAME": "lo"},
        same_stderr=False,
    ),
    "a SIGTERM that is blocked during a save": Program(
        """
        train()
        from opentelemetry import metrics
        getattr(metrics.get_meter_provider(), "force_flush", int)()  # an export starts whatever threads it needs
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)
        print("saved", flush=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        time.sleep(120)
        """,
        code=-signal.SIGTERM,
    ),
    "signals that are blocked and waited for": Program(
        """
        numbers = [signal.SIGUSR1, signal.SIGINT, signal.SIGALRM, signal.SIGTERM]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        for number in numbers:
            train()
            os.kill(os.getpid(), number)
            time.sleep(0.5)
            print(signal.sigpending(), signal.sigwait(numbers))
        print(sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
        """
    ),
    "SIGPIPE at its default, and nobody reading stderr": Program(
        """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
        train()
        """
    ),
    "stderr closed": Program("os.close(2); train()"),
    "the wake-up descriptor and the handlers": Program(
        """
        import asyncio, socket
        train()
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        previous = set_wakeup_fd(writer.fileno())
        print(previous, signal.signal(signal.SIGUSR1, lambda *_: None), signal.getsignal(signal.SIGTERM))
        os.kill(os.getpid(), signal.SIGUSR1)
        print(reader.recv(1), signal.set_wakeup_fd(previous) == writer.fileno(), set_wakeup_fd(-1))

        async def wait():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (heard := asyncio.Event()).set)
            os.kill(os.getpid(), signal.SIGTERM)
            print(await heard.wait())
        asyncio.run(wait())
        train()
        """,
        first="from signal import set_wakeup_fd\n",
    ),
    "a child's descriptors, signals and environment": Program(
        """
        import subprocess
        train()
        time.sleep(1)
        look = "import os, signal; print(os.listdir('/dev/fd'), signal.pthread_sigmask(0, []))"
        look += "; print('GRPC' in str(os.environ))"
        print(subprocess.check_output([sys.executable, "-I", "-c", look], close_fds=False))
        """
    ),
    "faulthandler in a forked child": Program(
        """
        import faulthandler
        train()
        with open("stacks", "w") as file:
            faulthandler.register(signal.SIGUSR1, file, all_threads=False)
            faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)
            warnings.simplefilter("ignore")
            if (child := os.fork()) == 0:
                for number in signal.SIGUSR1, signal.SIGUSR1, signal.SIGTERM:
                    os.kill(os.getpid(), number)
                time.sleep(120)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os.kill(os.getpid(), signal.SIGUSR1)
        print(open("stacks").read().count("Stack (most"))
        """
    ),
    "gevent": Program(
        """
        import gevent
        order = []
        def work(name):
            for _ in range(3):
                train(1)
                order.append(name)
                gevent.sleep(0.3)
        gevent.joinall([gevent.spawn(work, "a"), gevent.spawn(work, "b")], raise_error=True)
        print(sorted(order))
        """,
        first=_GEVENT,
        variables=_PATCH_BEFORE_THE_SDK,
    ),
    "gevent, and a SIGTERM": Program(
        """
        train()
        print("waiting", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(120)
        """,
        code=-signal.SIGTERM,
        first=f"import warnings, torch; warnings.simplefilter('ignore')\n{_GEVENT}",
    ),
    "gRPC in the forked child of a program that never trains": Program(
        """
        import concurrent.futures, multiprocessing, os, grpc

        def call_a_server_of_its_own():
            server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
            echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda body, _: body)}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", echo)])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                print(channel.unary_unary("/Test/Echo")(b"answered", timeout=60), flush=True)
            server.stop(60).wait()  # with no grace, the closing channel sometimes logs a GOAWAY on stderr

        child = multiprocessing.get_context("fork").Process(target=call_a_server_of_its_own)
        child.start()
        child.join()
        print(child.exitcode, os.environ.get("GRPC_ENABLE_FORK_SUPPORT"))
        """,
        with_torch=False,
        trains=False,
    ),
}
