"""How many planted mistakes the report finds and names rightly, and how many sound trainings it finds fault with.

A seed fixes each training's model, optimizer, sizes and the step at which its mistake begins. Each runs in processes of
its own, with no code of otel-train's in the script. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import random
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.launchers import LOOPBACK, NO_EXPORT
from support.reports import findings_in, report_in
from support.scripts import Forked, WarmServer

MIN_RIGHT = 0.95
SCRIPTS = Path(__file__).with_name("planted")
FRAMEWORKS = "pytorch", "lightning", "transformers"


class Case(NamedTuple):
    kind: str | None = None  # None for a sound training
    words: str = ""  # that the finding must have
    frameworks: tuple[str, ...] = FRAMEWORKS


MISTAKES = {
    "masked loss": Case("not_learning", "gradient was zero"),
    "short schedule": Case("not_learning", "learning rate was 0"),
    "detach": Case("untrained_parameters", "reached body in"),
    "checkpoint": Case("untrained_parameters", "reached body in"),
    "left out": Case("untrained_parameters", "reach middle,"),
    "no zero_grad": Case("gradients_not_cleared"),
    "left in eval": Case("wrong_mode", "", FRAMEWORKS[:2]),  # the Trainer calls `train()` in each step
    "no set_epoch": Case("duplicate_data", "set_epoch", FRAMEWORKS[::2]),  # Lightning calls it
    "seed in each epoch": Case("duplicate_data", "seed only once", ("lightning",)),
    "whole stream": Case("duplicate_data", "workers"),
    "no sampler": Case("duplicate_data", "ranks 0-1"),
    "lost weights": Case("bad_resume", "weights are not"),
    "lost optimizer": Case("bad_resume", "no state"),
    "lost schedule": Case("bad_resume", "learning rate"),
    "lost place": Case("bad_resume", "batches that the attempt before"),
    "NaN in a sample": Case("diverged", '"source": "input"'),
    "NaN in a layer": Case("diverged", '"module": "middle", "operation": "log"'),
}
SOUND = dict.fromkeys(["plain", "frozen body", "frozen batch norm", "rare head", "experts", "full batch"], Case())
SOUND |= dict.fromkeys(["replay buffer", "split stream", "two ranks", "resume"], Case())
SOUND |= dict.fromkeys(["GAN", "tensor parallel"], Case(frameworks=("pytorch",)))
WITH_AN_ONSET = "masked loss", "short schedule", "left in eval", "NaN in a layer"


def plans(cases: dict[str, Case], count: int, first_seed: int) -> Iterator[dict[str, Any]]:
    pairs = [(case, framework) for case, each in cases.items() for framework in each.frameworks]
    for seed, (case, framework) in zip(range(first_seed, first_seed + count), itertools.cycle(pairs), strict=False):
        draw = random.Random(f"{case} {seed}")
        epochs, epoch_steps, batch = draw.randint(4, 6), draw.randint(18, 30), draw.choice([8, 16, 32])
        stop = draw.randint(1, 2) * epoch_steps if case.startswith(("lost", "resume")) else None
        # Lightning can't go on in the middle of an epoch, and a plain loop can't with a shuffle.
        if stop and (case == "lost place" or (framework == "transformers" and draw.random() < 0.5)):
            stop = draw.randint(10, epoch_steps - 2)
        yield {
            "seed": seed,
            "case": case,
            "framework": framework,
            "model": draw.choice(["mlp", "convolution", "attention"]),
            "optimizer": draw.choice(["Adam", "AdamW", "SGD", "RMSprop"]),
            "rate": draw.choice([3e-4, 1e-3, 3e-3]),
            "batch": batch,
            "accumulation": draw.choice([1, 1, 2, 3]),
            "clips": draw.random() < 0.5,
            "shuffle": case == "seed in each epoch" or draw.random() < 0.7,
            "epochs": epochs,
            "epoch_steps": epoch_steps,
            "onset": draw.randint(15, epochs * epoch_steps - 35),
            "sample": draw.randrange(batch * epoch_steps),
            "stop": stop,
        }


def train(plan: dict[str, Any], folder: str, server: WarmServer) -> str | None:
    """Gives the last words of a script that has failed."""
    ranks = 2 if plan["case"] in ("no sampler", "two ranks", "tensor parallel") else 1
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    variables = {**os.environ, **LOOPBACK, **NO_EXPORT, "OTEL_TRAIN_STRICT": "1", "PLAN": json.dumps(plan)}
    for flags in [[], ["--resume"]] if plan["stop"] else [[]]:
        arguments = [SCRIPTS / f"with_{plan['framework']}.py", *flags]
        own = [group | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks)] if ranks > 1 else [{}]
        asked = {"arguments": arguments, "folder": folder, "instrumented": True}
        started = [Forked(server.socket, variables=variables | each, **asked) for each in own]
        errors = [each.communicate(240)[1] for each in started]
    return next((error[-1500:] for each, error in zip(started, errors, strict=True) if each.returncode), None)


def fault_with(plan: dict[str, Any], found: dict[str, Any]) -> str | None:
    case = (MISTAKES | SOUND)[plan["case"]]
    # Gradients that pile up may well make the loss diverge, and two ranks on a busy machine may be uneven.
    kinds = [kind for kind in found if kind != "straggler" and (kind, plan["case"]) != ("diverged", "no zero_grad")]
    if kinds != [case.kind] * bool(case.kind):
        return f"found {[each['evidence'][0] for each in found.values()] or 'nothing'}"
    if case.kind is None:
        return None
    finding = found[case.kind]
    if case.words not in json.dumps(finding):
        return f"said {finding['evidence']}"
    if plan["case"] in WITH_AN_ONSET and finding["step"] != plan["onset"]:
        return f"gave step {finding['step']} for {plan['onset']}"
    if plan["case"] == "NaN in a sample" and finding["origin"]["samples"] != [plan["sample"]]:
        return f"gave samples {finding['origin']['samples']} for {plan['sample']}"
    return None


def score(chosen: list[dict[str, Any]], server: WarmServer) -> int:
    """How many are right."""
    right: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(os.cpu_count()) as threads:
        folders = [tempfile.mkdtemp(dir=root) for _ in chosen]
        errors = threads.map(train, chosen, folders, itertools.repeat(server))
        for plan, folder, error in zip(chosen, folders, errors, strict=True):
            fault = f"failed: {error}" if error else fault_with(plan, findings_in(report_in(f"{folder}/.otel-train")))
            right[plan["framework"]] += not fault
            if fault:
                print(f"seed {plan['seed']}, {plan['case']} in {plan['framework']}: {fault}", flush=True)
    totals = Counter(plan["framework"] for plan in chosen)
    print(", ".join(f"{name} {right[name]} of {total}" for name, total in totals.items()), flush=True)
    return right.total()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planted", type=int, default=141)
    parser.add_argument("--sound", type=int, default=128)
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    server = WarmServer(dict(os.environ), "torch", "torch._dynamo", "lightning", "transformers.trainer")
    server.socket  # noqa: B018  # started before the threads are
    found = score(list(plans(MISTAKES, options.planted, options.first_seed)), server)
    print(f"Found and rightly named: {found} of {options.planted} planted mistakes")
    clear = score(list(plans(SOUND, options.sound, options.first_seed)), server)
    print(f"With a finding: {options.sound - clear} of {options.sound} sound trainings")
    return int(found < MIN_RIGHT * options.planted or clear < options.sound)


if __name__ == "__main__":
    sys.exit(main())
