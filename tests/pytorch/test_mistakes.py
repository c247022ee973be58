"""Trainings that are wrong with no error, each kind beside sound ones that look like it."""

import contextlib
import copy
import itertools

import pytest
import torch
from support.reports import findings_in
from support.training import learn
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import otel_train
from otel_train._internal.adapters.torch.learning import updates
from otel_train._internal.adapters.torch.learning.probe import LearningProbe
from otel_train._internal.schema import mistakes, thresholds

STEPS = 60


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))
        self.middle, self.head = nn.Linear(16, 16), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.middle(self.body(x)))


def error(model, x=None):
    x = torch.randn(16, 8) if x is None else x
    return (model(x)[:, 0] - x.sum(1)).square().mean()


def adam(*parts):
    return torch.optim.Adam([each for part in parts for each in part.parameters()], 1e-2)


def train(model, optimizer=None, steps=STEPS, loss=error, after=lambda _: None):
    optimizer = optimizer or adam(model)
    for number in range(1, steps + 1):
        learn(optimizer, loss(model))
        after(number)


def epochs(loader, count=3, before=lambda _: None):
    model = Net()
    optimizer = adam(model)
    for epoch in range(count):
        before(epoch)
        for x in loader() if callable(loader) else loader:
            learn(optimizer, error(model, x))


WRONG, SOUND = {}, {}


def wrong(kind, step, words=""):
    return lambda case: WRONG.setdefault(case.__name__, (case, kind, step, words))


def sound(case):
    SOUND[case.__name__] = case


@wrong("not_learning", 1, "Every gradient was zero")
def rounding_in_the_loss():
    train(Net(), loss=lambda model: model(torch.randn(16, 8)).round().square().mean() + 1)


@wrong("not_learning", 31, "Every gradient was zero")
def all_labels_masked_from_some_step():
    steps, model = itertools.count(1), Net()
    train(model, torch.optim.SGD(model.parameters(), 1e-4), loss=lambda _: error(model) * (next(steps) <= 30))


@wrong("not_learning", 158, "Every gradient was zero")  # the first look after step 150
def saturated_from_some_step():
    steps = itertools.count(1)
    train(Net(), steps=200, loss=lambda model: (error(model) + 1e4 * (next(steps) > 150)).clamp(max=20) + 99)


@wrong("not_learning", 1, "Every gradient was zero")
def cleared_in_place_before_the_update():
    optimizer = adam(model := Net())
    for _ in range(STEPS):
        error(model).backward()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()


@wrong("not_learning", 161, "learning rate was 0")
def schedule_shorter_than_the_run():
    schedule = lr_scheduler.LambdaLR(optimizer := adam(model := Net()), lambda done: max(0, 1 - done / 160))
    train(model, optimizer, 200, after=lambda _: schedule.step())


@wrong("not_learning", 121, "learning rate was 0")
def an_epochs_schedule_stepped_for_each_batch():
    schedule = lr_scheduler.StepLR(optimizer := adam(model := Net()), 20, 0.04)
    train(model, optimizer, 200, after=lambda _: schedule.step())


@sound
def schedule_that_ends_a_few_steps_early():
    schedule = lr_scheduler.LambdaLR(optimizer := adam(model := Net()), lambda done: max(0, 1 - done / 55))
    train(model, optimizer, after=lambda _: schedule.step())


@sound
def hinge_loss_that_is_solved():
    x, model = torch.randn(16, 8), nn.Linear(8, 1)
    train(model, steps=300, loss=lambda _: (1 - model(x)[:, 0] * x[:, 0].sign() * 20).relu().mean())
    assert not model.weight.grad.any()


@sound
def most_batches_without_a_gradient():
    steps = itertools.count()
    train(Net(), steps=150, loss=lambda model: error(model) * (next(steps) % 11 == 2))


@wrong("untrained_parameters", 1, "reached body, middle in")
def reentrant_checkpoint_on_an_input_with_no_gradient():
    model = Net()
    model.forward = lambda x: model.head(checkpoint(lambda x: model.middle(model.body(x)), x, use_reentrant=True))
    with pytest.warns(UserWarning, match="requires_grad"):
        train(model)


@wrong("untrained_parameters", 1, "reached body in")
def detached_in_the_middle():
    model = Net()
    model.middle.register_forward_pre_hook(lambda _, given: given[0].detach())
    train(model, torch.optim.SGD(model.parameters(), 0.01))


@wrong("untrained_parameters", 1, "reached middle in")
def layer_left_out_of_forward():
    model = Net()
    model.forward = lambda x: model.head(model.body(x))
    train(model)


@wrong("untrained_parameters", 1, "reach head, and no optimizer")
def head_replaced_after_the_optimizer():
    optimizer = adam(model := Net())
    model.head = nn.Linear(16, 1)
    train(model, optimizer)


@wrong("untrained_parameters", 1, "reach extra, and no optimizer")
def layers_in_a_plain_list():
    model = Net()
    model.extra = [nn.Linear(8, 8), nn.Linear(8, 8)]
    model.register_forward_pre_hook(lambda _, given: model.extra[1](model.extra[0](given[0])))
    train(model)


@sound
def frozen_body():
    (model := Net()).body.requires_grad_(False).eval()
    train(model)


@sound
def body_under_no_grad_and_in_no_optimizer():
    model = Net()
    model.body.forward = torch.no_grad()(model.body.forward)
    train(model, adam(model.middle, model.head))


@sound
def head_that_is_used_once_near_the_end():
    model, steps = Net(), itertools.count(1)
    model.rare = nn.Linear(1, 1)
    model.register_forward_hook(lambda _, __, output: model.rare(output) if next(steps) == STEPS - 1 else None)
    train(model, torch.optim.SGD(model.parameters(), 0.01))


@sound
def expert_that_is_never_chosen():
    model = Net()
    model.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    model.middle.register_forward_hook(lambda _, __, output: model.experts[int(torch.randint(2, ()))](output))
    train(model)


@sound
def teacher_inside_the_model():
    model = Net()
    model.teacher = copy.deepcopy(model.body)
    model.body.register_forward_hook(lambda _, given, output: output - model.teacher(given[0]).detach() / 10)
    train(model)


@sound
def head_updated_by_hand():
    def by_hand(_):
        for each in model.head.parameters():
            each.data -= 0.01 * each.grad
            each.grad = None

    model = Net()
    train(model, adam(model.body, model.middle), after=by_hand)


@sound
def body_added_to_the_optimizer_later():
    model = Net()
    optimizer = adam(model.middle, model.head)
    train(model, optimizer, 40)
    optimizer.add_param_group({"params": model.body.parameters()})
    train(model, optimizer, 5)


@sound
def body_under_no_grad_in_a_second_phase():
    train(model := Net(), steps=5)
    model.body.forward = torch.no_grad()(model.body.forward)
    train(model, adam(model.middle, model.head))


@sound
def first_gradient_put_in_place_by_hand():
    optimizer = adam(model := Net())
    error(model).backward()
    for _ in range(STEPS):
        for each, gradient in zip(
            model.parameters(), torch.autograd.grad(error(model), model.parameters()), strict=True
        ):
            each.grad.copy_(gradient)
        error(model).backward()
        optimizer.step()


def without_clearing(clear):
    optimizer = torch.optim.SGD((model := Net()).parameters(), 1e-5)
    for number in range(1, STEPS):
        error(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        clear(model, number)


@wrong("gradients_not_cleared", 2)
def never_cleared():
    without_clearing(lambda *_: None)


@wrong("gradients_not_cleared", 2)
def cleared_once_in_an_epoch():
    without_clearing(lambda model, number: number % 20 or model.zero_grad())


@sound
def cleared_through_data():
    without_clearing(lambda model, _: [each.grad.data.zero_() for each in model.parameters()])


def gan(clears_critic):
    generator, critic = nn.Linear(8, 8), Net()
    for_generator, for_critic = adam(generator), adam(critic)
    for _ in range(STEPS):
        critic.train()
        if clears_critic:
            critic.zero_grad(set_to_none=False)
        fake = generator(torch.randn(16, 8))
        nn.functional.softplus(critic(fake.detach())).mean().backward()
        nn.functional.softplus(-critic(torch.randn(16, 8))).mean().backward()
        for_critic.step()
        learn(for_generator, nn.functional.softplus(-critic.eval()(fake)).mean())


@wrong("gradients_not_cleared", 2, "Net.")
def gan_that_clears_one_half():
    gan(clears_critic=False)


@sound
def gan_with_its_critic_in_eval_mode_for_the_generator():
    gan(clears_critic=True)


@sound
def gradients_put_in_place_by_hand():
    optimizer = adam(model := Net())
    for _ in range(STEPS):
        for each, gradient in zip(
            model.parameters(), torch.autograd.grad(error(model), model.parameters()), strict=True
        ):
            each.grad = gradient
        optimizer.step()


def evaluate_at(steps, model, then=lambda: None):
    def after(number):
        if number in steps:
            with torch.no_grad():
                error(model.eval())
            then()

    return after


@wrong("wrong_mode", 121)
def left_in_eval_mode():
    train(model := Net(), steps=150, after=evaluate_at([120], model))


@wrong("wrong_mode", 6)
def left_in_eval_mode_until_the_next_epoch():
    optimizer = adam(model := Net())
    for _ in range(3):
        train(model.train(), optimizer, 20, after=evaluate_at([5], model))


@sound
def batch_norm_frozen_late():
    train(model := Net(), after=evaluate_at([20], model, lambda: (model.train(), model.body[1].eval())))


@sound
def eval_mode_from_the_start():
    train(Net().eval())


@sound
def eval_mode_with_nothing_that_heeds_it():
    train(model := nn.Linear(8, 1), after=evaluate_at([20], model))


@sound
def eval_mode_once_the_body_is_frozen():
    train(model := Net(), after=evaluate_at([20], model, lambda: model.body.requires_grad_(False)))


DATA = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


@wrong("duplicate_data", 9, "order of the epoch before")
def no_set_epoch():
    epochs(DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, 0)))


@wrong("duplicate_data", 9, "order of the epoch before")
def seeded_in_each_epoch_with_a_new_loader():
    epochs(lambda: DataLoader(DATA, 8, shuffle=True), before=lambda _: torch.manual_seed(3))


@sound
def set_epoch_after_a_look_at_the_first_batch():
    next(iter(loader := DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, 0))))
    epochs(loader, before=loader.sampler.set_epoch)


@sound
def never_shuffled():
    epochs(DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, 0, shuffle=False)))


@sound
def full_batch():
    epochs(DataLoader(DATA, 64, shuffle=True), 30, before=lambda _: torch.manual_seed(3))


@sound
def replay_buffer():
    train(Net(), loss=lambda model: error(model, DATA[torch.randint(12, (16,))]))


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        return iter(DATA[torch.utils.data.get_worker_info().id :: 2] if self.is_split else DATA)


@wrong("duplicate_data", 1, "2 workers")
def stream_that_each_worker_reads_whole():
    epochs(DataLoader(Stream(False), 8, num_workers=2), 1)


@sound
def stream_split_between_workers():
    epochs(DataLoader(Stream(True), 8, num_workers=2), 1)


@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_is_named_with_its_step_in_the_report_in_an_event_and_on_stderr(finish, report, capsys, name):
    case, kind, step, words = WRONG[name]
    case()
    seen, found = finish(), findings_in(report())
    assert {kind: each["step"] for kind, each in found.items()} == {kind: step}
    assert words in found[kind]["evidence"][0]
    assert "/tests/" in found[kind]["location"]
    (event,) = seen.named("mistake")
    assert (event["training.mistake.kind"], event["training.step.number"]) == (kind, step)
    assert (seen.value("training.mistake.step"), f"{kind} on rank 0" in capsys.readouterr().err) == (step, True)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_training_that_looks_odd_gets_no_finding(finish, report, name):
    SOUND[name]()
    assert (finish().named("mistake"), findings_in(report())) == ([], {})


@pytest.mark.parametrize("name", ["never_cleared", "schedule_shorter_than_the_run"])
def test_a_check_can_be_switched_off(report, monkeypatch, capsys, name):
    case, kind, *_ = WRONG[name]
    monkeypatch.setenv("OTEL_TRAIN_SKIP_CHECKS", f" Wrong-Mode; {kind.upper()} ")
    case()
    said = report()
    assert (findings_in(said), said["checks"][kind]["status"]) == ({}, "not_checked")
    assert kind not in capsys.readouterr().err


def test_what_may_yet_pass_is_told_while_the_run_goes_on_and_withdrawn_if_it_does(live, report, monkeypatch):
    def standing():
        return [each.cause for each in live().health.mistakes]

    model, cuts = Net(), [True]
    model.middle.register_forward_pre_hook(lambda _, given: given[0].detach() if cuts else None)
    train(model, optimizer := adam(model))
    assert standing() == []
    monkeypatch.setattr(thresholds, "MISTAKE_PATIENCE_SECONDS", 0.0)
    assert standing() == [mistakes.CUT_OFF]
    cuts.clear()
    train(model, optimizer, 2)
    assert standing() == []
    said = report()
    passed = {kind for kind in mistakes.KINDS if said["checks"][kind]["status"] == "passed"}
    assert passed == {"not_learning", "untrained_parameters", "gradients_not_cleared", "wrong_mode"}


def test_a_head_that_a_stopped_run_had_yet_to_use_is_no_mistake(report):
    with contextlib.suppress(KeyboardInterrupt), otel_train.init():
        WRONG["layer_left_out_of_forward"][0]()
        raise KeyboardInterrupt
    assert list(findings_in(report())) == ["interrupted"]


def test_steps_with_no_pytorch_optimizer_are_listed_as_not_checked(report):
    for _ in range(STEPS):
        otel_train.traced_step(float)(1)
    checks = report()["checks"]
    assert {checks[kind]["status"] for kind in mistakes.KINDS} == {"not_checked"}


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 20))


def attempt(path, keep, steps=30, seed=None, schedule_of=warm_up, data=None, stops=False, rate=1e-2):
    with contextlib.suppress(KeyboardInterrupt), otel_train.init():
        torch.manual_seed(0)
        schedule = schedule_of(optimizer := torch.optim.Adam((model := Net()).parameters(), rate))
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        saved = torch.load(path, weights_only=False) if keep else {}
        for name in keep:
            parts[name].load_state_dict(saved[name])
        if seed is not None:
            torch.manual_seed(seed)
        for x in itertools.islice(itertools.chain(*[data] * 9) if data else itertools.repeat(None), steps):
            learn(optimizer, error(model, x))
            schedule.step()
        torch.save({name: part.state_dict() for name, part in parts.items()}, path)
        if stops:
            raise KeyboardInterrupt


ALL = "model", "optimizer", "schedule"
RESUMES = {
    "whole": ({"keep": ALL, "seed": 1}, []),
    "no weights": ({"keep": ALL[1:], "seed": 1}, ["weights"]),
    "no optimizer": ({"keep": ALL[::2], "seed": 1}, ["no state"]),
    "no schedule": ({"keep": ALL[:2], "seed": 1}, ["learning rate"]),
    "only weights": ({"keep": ALL[:1], "seed": 1}, ["no state", "learning rate"]),
    "the first batches again": ({"keep": ALL}, ["batches that the attempt before"]),
    "a fine-tuning at another rate": ({"keep": ALL[:1], "rate": 1e-3}, []),
}


@pytest.mark.parametrize("name", RESUMES)
def test_a_resume_is_held_against_the_save(report, tmp_path, name):
    options, lost = RESUMES[name]
    attempt(tmp_path / "last.pt", (), stops=True)
    attempt(tmp_path / "last.pt", **options)
    found = findings_in(said := report())
    evidence = [each for each in found.get("bad_resume", {}).get("evidence", []) if not each.startswith("See ")]
    assert (list(found), len(evidence)) == (["bad_resume"] * bool(lost), len(lost))
    assert all(words in line for words, line in zip(lost, evidence, strict=True))
    assert name != "whole" or said["checks"]["bad_resume"]["status"] == "passed"


@pytest.mark.parametrize(("steps", "found"), [(32, []), (24, ["bad_resume"])])
def test_only_within_an_epoch_is_it_wrong_to_resume_with_the_first_batch(report, tmp_path, steps, found):
    attempt(tmp_path / "last.pt", (), steps, data=DataLoader(DATA, 4), stops=True)
    attempt(tmp_path / "last.pt", ALL, data=DataLoader(DATA, 4))
    assert list(findings_in(report())) == found


def test_a_schedule_that_goes_on_from_the_optimizers_rate_need_not_be_saved(report, tmp_path):
    for keep in (), ALL[:2]:
        attempt(tmp_path / "last.pt", keep, seed=len(keep), schedule_of=lambda it: lr_scheduler.ExponentialLR(it, 0.95))
    assert findings_in(report()) == {}


def test_a_new_schedule_after_one_that_was_over_is_meant(report, tmp_path):
    for keep in (), ALL[:2]:
        attempt(
            tmp_path / "last.pt", keep, seed=len(keep), schedule_of=lambda it: lr_scheduler.OneCycleLR(it, 0.01, 30)
        )
    assert findings_in(report()) == {}


@pytest.mark.parametrize(("kind", "stops_clearing"), [("gradients_not_cleared", True), ("not_learning", False)])
def test_a_large_models_mistake_is_found_between_two_readings_of_its_layers(report, monkeypatch, kind, stops_clearing):
    monkeypatch.setattr(updates, "_SECONDS_APART", 1e-6)
    monkeypatch.setattr(updates, "paid_after", lambda _: 1e9)
    monkeypatch.setattr(LearningProbe, "gradient_is_zero", lambda *_: None)  # as on a GPU
    optimizer = adam(model := Net())
    train(model, optimizer, steps=140)
    for _ in range(60):
        if not stops_clearing:
            optimizer.zero_grad()
        (error(model) * stops_clearing + 1).backward()
        optimizer.step()
    assert 140 <= findings_in(report())[kind]["step"] <= 146
