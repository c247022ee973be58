import json

import pytest

from otel_train._internal.schema import features

# PyTorch itself still needs each name, so it is hidden from our code alone. One forked child trains without each.
SCRIPT = """
    import importlib, io, json, os, sys, types
    import torch, torch._dynamo.output_graph
    from torch import nn
    import otel_train, otel_train._internal.cli.commands, otel_train._internal.runtime.reporting  # once for all
    from otel_train._internal.cli.main import main
    from otel_train._internal.schema import features
    from otel_train.instrumentation.torch import TorchInstrumentor

    torch.optim.SGD(nn.Linear(1, 1).parameters()).step()

    def hide(name):
        module, _, paths = name.partition(":")
        for path in paths.split("|"):
            *parents, last = path.split(".")
            owner = importlib.import_module(module)
            for parent in parents:
                owner = getattr(owner, parent)
            if isinstance(owner, types.ModuleType):
                def find(self, wanted, last=last, earlier=type(owner).__getattribute__):
                    if wanted == last and sys._getframe(1).f_globals["__name__"].startswith("otel_train"):
                        raise AttributeError(wanted)
                    return earlier(self, wanted)
                owner.__class__ = type("Hiding", (type(owner),), {"__getattribute__": find})
        exists = features._exists
        features._exists = lambda asked: asked != name and exists(asked)

    def train():
        TorchInstrumentor().instrument()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        for ids in torch.utils.data.DataLoader(torch.randint(10, (12, 5)), 2):
            scaler.scale(model(ids).square().mean()).backward()
            scaler.step(optimizer), scaler.update(), schedule.step(), optimizer.zero_grad()
        torch.save(model.state_dict(), "last.pt")
        otel_train.finish()
        sys.stdout = io.StringIO()
        main(["report", "--json"])
        return {**json.loads(sys.stdout.getvalue()), "weights": model[1].weight.tolist()}

    for number, name in enumerate(["", *sys.argv[1:]]):
        if not os.fork():
            os.environ["OTEL_TRAIN_DIR"], sys.stderr = f"run{number}", io.StringIO()
            try:
                name and hide(name)
                said = train()
            except BaseException as error:
                said = {"error": repr(error)}
            os.write(1, json.dumps({**said, "stderr": sys.stderr.getvalue()}).encode() + b"\\n")
            os._exit(0)
        os.wait()
"""
FIGURES = "steps", "samples", "tokens", "flops", "parameters", "loss", "planned_steps", "weights"
LOSSES = {
    features.TENSOR_VALUES: {"loss", "parameters", "tokens", "flops"},
    features.BACKWARD: {"loss", "samples", "parameters", "tokens", "flops"},
    features.MODEL_CALLS: {"parameters", "tokens", "flops"},
    features.TOKENS: {"tokens"},
    features.FLOPS: {"flops"},
    features.FLOPS_BESIDE_DYNAMO: {"flops"},
    features.LOSS_SCALE: {"loss"},
    features.SCHEDULES: {"planned_steps"},
}


@pytest.mark.any_release
def test_a_missing_private_name_costs_only_the_figures_that_need_it(run_script):
    names = list(dict.fromkeys(name for each in features.TABLE if each.package == "torch" for name in each.names))
    whole, *reports = map(json.loads, run_script(SCRIPT, *names, instrumented=False).stdout.splitlines())
    assert [whole[figure] for figure in FIGURES[:5]] == [6, 12, 60, 3 * 2 * 60 * 4 * 10, 90]
    assert None not in [whole[figure] for figure in FIGURES]
    got, wanted = {}, {}
    for name, report in zip(names, reports, strict=True):
        lost = set().union(*(figures for each, figures in LOSSES.items() if name in " ".join(each.names)))
        wanted[name] = {figure: None if figure in lost else whole[figure] for figure in FIGURES}
        got[name] = report if "error" in report else {figure: report[figure] for figure in FIGURES}
        assert not lost or "switched off, since this release has no" in report["stderr"], name
    assert {name: got[name] for name in names if got[name] != wanted[name]} == {}
