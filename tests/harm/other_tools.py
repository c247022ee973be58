"""Tools that look at frames, functions or modules."""

from support.programs import Program

PROGRAMS = {
    "the profiler with stacks": Program(
        """
        with torch.profiler.profile(with_stack=True) as profile:
            train()
            nn.Sequential(nn.Embedding(9, 4), model)(torch.arange(8).view(2, 4) + 1).mean().backward()
        profile.export_chrome_trace("trace.json")
        print([(each.key, each.count) for each in profile.key_averages() if "mm" in each.key])
        print(open("trace.json").read().count("nn.Module: Linear"))
        """,
        same_stderr=False,
    ),
    "the profiler's FLOPs and PyTorch's own counter": Program(
        """
        from torch.utils.flop_counter import FlopCounterMode
        with torch.profiler.profile(with_flops=True, record_shapes=True) as profile:
            train()
        print(sum(each.flops for each in profile.key_averages()))
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(5, 4)).sum().backward()
        print(counter.get_total_flops())
        """,
        same_stderr=False,
    ),
    "export, fx and TorchScript": Program(
        """
        from torch.fx.experimental.proxy_tensor import make_fx
        warnings.simplefilter("ignore")
        train()
        x = torch.ones(2, 4)
        for strict in False, True:
            graph = torch.export.export(model, (x,), strict=strict).graph
            print([(str(node.target), list(node.meta.get("nn_module_stack", {}).values())) for node in graph.nodes])
            print(["otel_train" in (node.stack_trace or "") for node in graph.nodes])
        print(torch.fx.symbolic_trace(model).code, make_fx(model)(x).code)
        script, trace = torch.jit._script.script, torch.jit._trace.trace  # the newest releases no longer offer them
        print(script(model).code, trace(model, x).code)

        @script
        def learn(loss: torch.Tensor):
            torch.autograd.backward([loss])

        learn(model(x).sum())
        train()
        """
    ),
    "ONNX export": Program(
        """
        import onnx
        warnings.simplefilter("ignore")
        train()
        for options in [{"dynamo": False}] + [{"dynamo": True, "verbose": False}] * (torch.__version__ >= "2.6"):
            torch.onnx.export(model.eval(), (torch.ones(2, 4),), "model.onnx", **options)
            print([(node.name, node.op_type) for node in onnx.load("model.onnx").graph.node])
        """,
        needs=("onnx",),
        same_stderr=False,
    ),
    "cProfile and a tracer": Program(
        """
        import cProfile, pstats
        with cProfile.Profile() as profile:
            train()
        calls = pstats.Stats(profile).stats.items()
        print([counts[1] for (file, _, name), counts in calls if file.endswith("linear.py") and name == "forward"])
        lines = []
        def tracer(frame, event, _):
            if frame.f_code is train.__code__:
                lines.append((event, frame.f_lineno))
                return tracer
        sys.settrace(tracer)
        train(2)
        print(lines, sys.gettrace() is tracer)
        sys.settrace(None)
        """
    ),
    "pdb": Program(
        """
        import io, pdb
        typed = ["break nn.Linear.forward", "continue", "p input.shape", "return", "p __return__.shape", "continue"]
        typed += ["p self.out_features", "clear 1", "continue"]
        debugger = pdb.Pdb(stdin=io.StringIO("\\n".join(typed)), stdout=sys.stdout, nosigint=True, readrc=False)
        sys.stdout = debugger.stdout = shown = io.StringIO()
        debugger.runcall(train)
        sys.stdout = sys.__stdout__
        print([line for line in shown.getvalue().splitlines() if line.startswith("(Pdb) ") and "/" not in line])
        """
    ),
    "a model that is saved whole, and sent to a process": Program(
        """
        import copy, multiprocessing, pickle
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        train()
        for each in model, optimizer, schedule.state_dict(), DataLoader(range(4), shuffle=True), model.__call__:
            print(b"otel_train" in pickle.dumps(each), type(copy.deepcopy(each)).__name__)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(torch.save, (model.state_dict(), "model.pt"))
        print(list(torch.load("model.pt", weights_only=True)))
        """
    ),
}
