"""Objects whose methods have side effects, so that a look at them would change the training."""

from support.programs import Program

PROGRAMS = {
    "updates by hand, with a padded batch, under a mode that counts operators": Program(
        """
        class Counting(torch.overrides.TorchFunctionMode):
            calls = 0
            def __torch_function__(self, function, types, args=(), kwargs=None):
                self.calls += 1
                return function(*args, **(kwargs or {}))
        del optimizer
        words = nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5))
        with Counting() as mode:
            for ids in torch.randint(5, (8, 2, 6)):
                nn.functional.cross_entropy(words(ids).flatten(0, 1), ids.flatten(), ignore_index=0).backward()
                for weight in words.parameters():
                    weight.data -= 0.1 * weight.grad
        print(mode.calls, words[1].weight.tolist())
        """
    ),
    "batches that draw random numbers when they are looked at": Program(
        """
        import collections, collections.abc, dataclasses
        def drawn(*_):
            return torch.randn(2, 4)

        class Lazy(collections.abc.Mapping):
            __getitem__, __iter__, __len__ = drawn, lambda _: iter("x"), lambda _: 1
        class Augmenting(dict):
            __getitem__ = drawn
            def items(self): return [("x", drawn())]
            def values(self): return [drawn()]
        class Wrapped(collections.UserDict):
            __getitem__ = drawn
        class Listed(list):
            __getitem__, __iter__ = drawn, lambda _: iter([drawn()])
        @dataclasses.dataclass
        class Fields:
            x: int = 0
            __getitem__ = drawn
            def __getattribute__(self, name): return drawn() if name == "x" else object.__getattribute__(self, name)
        class Proxy:
            __getitem__ = __getattr__ = drawn
            __class__ = property(lambda _: (drawn(), dict)[1])

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = model
            def forward(self, batch):
                return self.inner(batch["x"])

        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(range(4))

        net = Net()
        for batch in Lazy(), Augmenting(x=0), Wrapped(x=0), Listed([0]), Fields(), Proxy():
            for data in range(4), Rows():
                for each in DataLoader(data, 2, collate_fn=lambda _: batch):
                    net(each).sum().backward()
                    optimizer.step()
            print(torch.rand(()).item())
        """
    ),
    "a dataset and samplers that count their calls": Program(
        """
        import collections
        calls = collections.Counter()
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                calls["rows"] += 1
                return 6
            def __getitem__(self, _): return torch.ones(4)
        class Order(torch.utils.data.Sampler):
            def __iter__(self): return iter(range(6))
            def __len__(self):
                calls["order"] += 1
                return 6
        class Indices(list):
            def __len__(self):
                calls["indices"] += 1
                return 2

        for options in {}, {"shuffle": True}, {"sampler": Order()}, {"batch_sampler": [Indices([0, 1])]}:
            for x in DataLoader(Rows(), **options):
                model(x).sum().backward()
                optimizer.step()
            print(dict(calls))
        """
    ),
    "a model with methods and attributes of its own": Program(
        """
        looks = []
        class Net(nn.Sequential):
            def __getattr__(self, name):
                looks.append(name)
                return super().__getattr__(name)
            def parameters(self, *args): looks.append("parameters"); return super().parameters(*args)
            def modules(self): looks.append("modules"); return super().modules()
            def __repr__(self): looks.append("repr"); return "net"
            def __eq__(self, other): looks.append("eq"); return self is other
            def __hash__(self): return id(self)
            batch_first = property(lambda _: looks.append("batch_first"))

        model = Net(*model)
        train()
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        train()
        print(looks)
        """
    ),
    "modes and tensor subclasses that count operators": Program(
        """
        from torch.utils._python_dispatch import TorchDispatchMode
        seen = []
        def note(function, args, kwargs):
            seen.append(getattr(function, "__name__", ""))
            return function(*args, **kwargs or {})
        class Functions(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None): return note(function, args, kwargs)
        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None): return note(function, args, kwargs)
        class Noted(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                seen.append(getattr(function, "__name__", ""))
                return super().__torch_function__(function, types, args, kwargs)

        for mode in Functions(), Operators():
            with mode:
                train()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        model(torch.ones(3, 4).as_subclass(Noted)).sum().backward()
        optimizer.step()
        print(seen)
        """
    ),
    "a path that picks a new name each time, and a file of the script's own": Program(
        """
        import io, itertools
        numbers, looks = itertools.count(), []
        class Next(os.PathLike):
            def __fspath__(self): return f"model-{next(numbers)}.pt"
            __str__ = __fspath__
        class Upload:
            def write(self, data): return len(data)
            def flush(self): pass
            def tell(self): looks.append("tell"); return 0
            name = path = property(lambda _: looks.append("name"))

        train()
        torch.save({}, Next())
        torch.save({}, Upload())
        print(next(numbers), looks)
        """
    ),
    "an OmegaConf configuration with resolvers and a missing value": Program(
        """
        import lightning, logging, omegaconf
        logging.disable()
        warnings.simplefilter("ignore")
        resolved = []
        omegaconf.OmegaConf.register_new_resolver("draw", lambda: resolved.append(1) or torch.rand(()).item())
        class Task(lightning.LightningModule):
            def __init__(self, config):
                super().__init__()
                self.save_hyperparameters()
                self.model = model
            def training_step(self, x): return self.model(x).sum()
            def configure_optimizers(self): return optimizer

        config = omegaconf.OmegaConf.create({"seed": "${draw:}", "later": "???", "more": ["${draw:}", "???"]})
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(Task(config), DataLoader(torch.ones(3, 4)))
        print(resolved)
        """,
        needs=("omegaconf",),
    ),
}
