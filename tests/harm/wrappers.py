"""Ways to tell a wrapper from the function that it wraps."""

from support.programs import Program

# Every function and method of the named packages, so that a new wrapper is covered with no new row.
_DESCRIBE = """
import copy, inspect, pickle, sys

def attempt(look, function):
    try:
        return look(function)
    except Exception as error:
        return type(error).__name__

def described(function):
    looks = [
        lambda each: (each.__module__, each.__qualname__, len(each.__doc__ or "")),
        lambda each: [(str(one.kind), name) for name, one in inspect.signature(each).parameters.items()],
        lambda each: set(inspect.getfullargspec(each).args) <= set(inspect.signature(each).parameters),
        lambda each: inspect.getsourcelines(inspect.unwrap(each))[1],
        lambda each: (pickle.loads(pickle.dumps(each)) is each, copy.deepcopy(each) is each),
        lambda each: (inspect.isbuiltin(each), type("Holder", (), {"it": each})().it is each),
    ]
    return [attempt(look, function) for look in looks]

def describe(*owners):
    for owner in owners:
        for name, function in inspect.getmembers(owner) if inspect.isclass(owner) else sorted(vars(owner).items()):
            if inspect.isfunction(function) or inspect.isbuiltin(function):
                print(owner.__name__, name, described(function))
"""

PROGRAMS = {
    "warnings, a traceback and a profile from layers, once the model's calls are no longer counted": Program(
        """
        class Failing(nn.Module):
            def forward(self, x):
                if step == 30:
                    warnings.warn("from the frame that calls a layer", stacklevel=3)
                return x @ x if step == 45 else x
        model = nn.Sequential(nn.Linear(3, 2), nn.Softmax(), nn.Sequential(Failing()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def one_step():
            model(torch.ones(4, 3)).sum().backward(), optimizer.step()
        for step in range(44):
            if step == 10:
                warnings.simplefilter("default")
                warnings.showwarning = lambda text, _, file, line, *rest: print(text, file, line)
            one_step()
        with torch.profiler.profile(with_stack=True) as profile:
            one_step()
        profile.export_chrome_trace("trace.json")
        print(open("trace.json").read().count('"nn.Module: Failing_0"'))
        step = 45
        try:
            one_step()
        except RuntimeError as error:
            import traceback
            frames = traceback.extract_tb(error.__traceback__)
            print([each.name for each in frames if "otel_train" not in each.filename])
        """,
        same_stderr=False,  # the profiler logs the time
    ),
    "a recursive model, as deep as plain Python lets it go": Program(
        """
        import threading
        class Tree(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = nn.Linear(4, 4)
            def forward(self, x, depth):
                return self.cell(self(x, depth - 1) if depth else x).tanh()
        def learn(net, *given):
            own = torch.optim.SGD(net.parameters(), 0.01)
            for _ in range(6):
                net(torch.ones(2, 4), *given).sum().backward()
                own.step()
            print(sum(each.sum().item() for each in net.parameters()), sys.getrecursionlimit())
        nested = nn.Linear(4, 4)
        for _ in range(225):
            nested = nn.Sequential(nested)
        learn(Tree(), 235), learn(nested)
        (other := threading.Thread(target=lambda: print(Tree()(torch.ones(4), 235)))).start()
        other.join()
        """,
        variables={"OTEL_TRAIN_SUMMARY": "off"},
    ),
    "the methods of a parameter": Program(
        """
        import pickle
        class Frozen(torch.Tensor):
            def requires_grad_(self, flag=True):
                return self
        class FrozenParameter(nn.Parameter, Frozen): ...
        train()
        print(pickle.dumps(nn.Parameter.requires_grad_), sorted(vars(nn.Parameter)))
        print(FrozenParameter(torch.ones(1), False).requires_grad_().requires_grad)
        """
    ),
    "freezing a parameter": Program(
        """
        import copy, pickle
        train()
        weight = nn.Parameter(torch.ones(2))
        print(weight.requires_grad_(False) is weight, weight.requires_grad, weight.requires_grad_(requires_grad=True))
        weight.requires_grad = False
        print(copy.deepcopy(weight).requires_grad, pickle.loads(pickle.dumps(weight)).requires_grad, vars(weight))
        class Loud(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                print(function.__name__, function in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__))
                return function(*args, **kwargs or {})
        with Loud():
            weight.requires_grad = weight.requires_grad_().requires_grad
        whole = nn.Parameter(torch.ones(2, dtype=torch.int64), requires_grad=False)
        for attempt in whole.requires_grad_, lambda: setattr(weight, "requires_grad", 1):
            try:
                attempt()
            except RuntimeError as error:
                print(error)
        @torch.compile(backend="eager")
        def toggled(x):
            weight.requires_grad_(not weight.requires_grad)
            return x * weight
        print([toggled(torch.ones(2)).requires_grad for _ in range(3)])
        """,
    ),
    "signatures and pickles of PyTorch and the interpreter": Program(
        """
        import safetensors.torch, torch.distributed.checkpoint, tqdm
        from torch.optim import lr_scheduler
        from torch.utils import data
        warnings.simplefilter("ignore")
        list(DataLoader(range(2), batch_sampler=[[0, 1]]))
        train()
        describe(sys, signal, type(exit), tqdm.tqdm, safetensors.torch, torch.distributed.checkpoint)
        describe(torch.serialization, torch.autograd, nn.Module, nn.utils, nn.utils.clip_grad, torch.amp.GradScaler)
        describe(torch.optim.Optimizer, lr_scheduler.LRScheduler, lr_scheduler.SequentialLR)
        describe(DataLoader, data.dataloader._BaseDataLoaderIter, data.SequentialSampler)
        print(described(torch.save), described(torch.load), repr(sys.exit))
        print([inspect.getfullargspec(each).args for each in (torch.save, torch.autograd.backward, nn.Module.__call__)])
        """,
        first=_DESCRIBE,
    ),
    "signatures and pickles of the trainers": Program(
        """
        import accelerate, lightning, transformers
        warnings.simplefilter("ignore")
        train()
        describe(lightning.Trainer, lightning.Fabric, accelerate.Accelerator)
        describe(transformers.Trainer, transformers.PreTrainedModel)
        """,
        first=_DESCRIBE,
    ),
    "signatures and pickles of JAX, Keras and the trackers": Program(
        """
        import os, warnings
        os.environ["KERAS_BACKEND"] = "jax"
        warnings.simplefilter("ignore")
        import jax, keras, mlflow, optax, orbax.checkpoint, tensorboardX, wandb
        describe(optax, keras.saving, keras.models, keras.Model)
        describe(orbax.checkpoint.Checkpointer, orbax.checkpoint.AsyncCheckpointer)
        describe(tensorboardX.SummaryWriter, wandb.Run)
        print(described(jax.jit), described(mlflow.log_metric), described(mlflow.MlflowClient.log_batch))
        print(described(jax.jit(attempt)))
        """,
        first=_DESCRIBE,
        needs=("jax", "keras", "mlflow", "optax", "orbax", "tensorboardX", "wandb"),
        with_torch=False,
        trains=False,
        same_stderr=False,
    ),
    "compiling the functions that are wrapped": Program(
        """
        warnings.simplefilter("ignore")
        graphs = []
        def compiled(function):
            return torch.compile(function, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)

        optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.01))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train()
        parameters = list(model.parameters())
        calls = [
            (nn.utils.clip_grad_norm_, parameters, 1.0),
            (lambda: nn.utils.clip_grad_norm_(parameters, 0.5),),
            (model.__call__, torch.ones(2, 4)),
            (optimizer.step,),
            (schedule.step,),
        ]
        if hasattr(nn.utils, "clip_grads_with_norm_"):
            calls.append((nn.utils.clip_grads_with_norm_, parameters, 0.1, torch.tensor(2.0)))
        for function, *arguments in calls:
            torch._dynamo.reset()
            compiled(function)(*arguments)
            print(graphs)
        """,
        same_stderr=False,
    ),
    "where warnings and log records point": Program(
        """
        import logging, tqdm
        logging.basicConfig(stream=sys.stdout, format="%(filename)s:%(lineno)d %(message)s")
        class Noisy(nn.Linear):
            def forward(self, x):
                for level in range(1, 6):
                    warnings.warn(f"level {level}", stacklevel=level)
                    logging.warning("level %d", level, stacklevel=level) if sys.version_info >= (3, 11) else None
                return super().forward(x)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
            train()
            nn.utils.clip_grad_norm_((each for each in ()), 1.0)
            nn.Softmax()(torch.ones(2))
            nn.Sequential(Noisy(4, 4))(torch.ones(4))
            torch.optim.SGD([model[0].weight] * 2)
            iter(DataLoader(range(2), pin_memory=True))
            torch.save({}, "empty.pt")
            torch.load("empty.pt")
        print([(os.path.basename(each.filename), each.lineno, str(each.message)[:30]) for each in caught])
        """
    ),
    "sys.exit on a class": Program(
        """
        class Runner:
            stop = sys.exit
        train()
        print("stopping", flush=True)
        Runner().stop(7)
        """,
        code=7,
    ),
}
