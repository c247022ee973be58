"""Loops as people write them. Each is checked against what it counted itself."""

import copy
import threading

import pytest
import torch
from support.training import counts, learn, model_and_optimizer, regression, step
from torch import nn

import otel_train


def test_a_plain_loop(finish):
    model, optimizer = model_and_optimizer()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    loader, losses = regression(), []
    for _ in range(2):
        for x, y in loader:
            loss = nn.MSELoss()(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            losses.append(loss.item())
        schedule.step()
    seen = finish()
    assert counts(seen) == (6, 20, 2, 0)
    assert seen.step_values("training.loss") == losses
    assert seen.step_values("training.samples") == [4, 4, 2] * 2
    assert (seen.value("training.gradient_norm"), seen.value("training.learning_rate")) == (norm.item(), 0.005)
    assert (seen.value("training.tokens"), seen.info["training.parameters"]) == (None, 81)
    assert set(seen.phases) == {"startup", "data", "forward", "backward", "optimizer", "other"}
    assert not any(span.failed for span in seen.all_spans)


@pytest.mark.parametrize("with_loader", [True, False])
def test_accumulated_micro_batches_are_one_step(finish, with_loader):
    model, optimizer = model_and_optimizer()
    batches = regression(20) if with_loader else [(torch.randn(4, 8), 0.0) for _ in range(5)]
    losses = [0.0] * 3
    for index, (x, y) in enumerate(batches):
        loss = (model(x) - y).square().mean() / 2
        loss.backward()
        losses[index // 2] += loss.item()
        if index % 2:
            optimizer.step()
    optimizer.step()
    seen = finish()
    assert seen.step_values("training.loss") == losses
    assert seen.step_values("training.samples") == [8, 8, 4]
    assert [epoch["training.steps"] for epoch in seen.spans("training.epoch")] == [3] * with_loader


def test_two_optimizers_after_one_backward_pass_are_one_step(finish):
    model, _ = model_and_optimizer()
    first = torch.optim.SGD([{"params": model[0].weight}, {"params": model[0].bias, "lr": 0.2}], lr=0.1)
    second = torch.optim.Adam(model[2].parameters(), lr=0.3)
    for _ in range(4):
        model(torch.randn(4, 8)).sum().backward()
        first.step()
        second.step()
    seen = finish()
    assert counts(seen) == (4, 16, 0, 0)
    rates = seen.by("training.learning_rate", "training.optimizer.index", "training.optimizer.group")
    assert rates == {(0, 0): 0.1, (0, 1): 0.2, (1, 0): 0.3}


@pytest.mark.parametrize("with_loader", [True, False])
@pytest.mark.parametrize("generator_every", [1, 2])
def test_a_gans_two_updates_are_one_step_and_its_losses_add_up(finish, with_loader, generator_every):
    generator, critic = nn.Linear(3, 8), nn.Linear(8, 1)
    generating, judging = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    losses = []
    for index, (real, _) in enumerate(regression(20) if with_loader else [(torch.randn(4, 8), 0)] * 5):
        real_loss = critic(real).mean()
        real_loss.backward()
        with torch.no_grad():
            fake = generator(torch.randn(4, 3))
        losses.append(real_loss.item() + learn(judging, critic(fake).mean()))
        if (index + 1) % generator_every == 0:
            losses[-1] += learn(generating, -critic(generator(torch.randn(4, 3))).mean())
    seen = finish()
    assert counts(seen) == (5, 20, with_loader, 0)
    assert seen.step_values("training.loss") == pytest.approx(losses)


def test_one_optimizer_taking_over_from_another_loses_no_step(finish):
    model, first = model_and_optimizer()
    second = torch.optim.Adam(model.parameters())
    losses = [step(model, optimizer) for optimizer in [first] * 3 + [second] * 3]
    assert finish().step_values("training.loss") == losses


def test_an_optimizer_that_wraps_another_is_one_update(finish):
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    model, _ = model_and_optimizer()
    optimizer = Lookahead(Subclass(model.parameters(), lr=0.1))
    losses = [step(model, optimizer) for _ in range(3)]
    assert finish().step_values("training.loss") == losses


def test_a_closure_evaluated_many_times_is_one_step_with_its_first_loss(finish):
    model, optimizer = model_and_optimizer(torch.optim.LBFGS)
    x = torch.randn(6, 8)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item(), optimizer.step(closure=closure).item()]
    seen = finish()
    assert (seen.step_values("training.loss"), seen.value("training.samples")) == (losses, 12)


def test_optimizers_stepped_from_gradient_hooks_make_one_step(finish):
    model, _ = model_and_optimizer()
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda each: optimizers[each].step())
    for _ in range(3):
        model(torch.randn(4, 8)).sum().backward()
    assert counts(finish()) == (3, 12, 0, 0)


@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_gives_the_unscaled_loss_and_counts_skipped_updates(finish, fused):
    model, _ = model_and_optimizer()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler, losses = torch.amp.GradScaler("cpu", init_scale=2.0**18), []
    for x, y in regression(40):
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(model(x).float(), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    seen = finish()
    assert scaler.get_scale() < 2**18
    assert seen.step_values("training.loss") == losses
    assert seen.step_values("training.step.number") == list(range(1, 11))
    assert seen.value("training.nonfinite_steps") == 0


def test_a_loop_with_no_modules_has_steps_and_loss_but_nothing_guessed(finish):
    weight = torch.randn(8, 8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    losses = [learn(optimizer, (weight @ weight).mean()) for _ in range(3)]
    seen = finish()
    assert seen.step_values("training.loss") == losses
    assert (seen.value("training.samples"), seen.value("training.flops")) == (None, None)


def test_a_module_that_is_a_whole_trainer(finish):
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = model_and_optimizer()

        def forward(self):
            return [step(self.model, self.optimizer) for _ in range(4)]

    losses = Trainer()()
    assert finish().step_values("training.loss") == losses


def test_step_numbers_go_on_from_a_restored_optimizer(finish):
    model, optimizer = model_and_optimizer(torch.optim.Adam)
    for _ in range(3):
        step(model, optimizer)
    state = copy.deepcopy(optimizer.state_dict())
    model, optimizer = model_and_optimizer(torch.optim.Adam)
    optimizer.load_state_dict(state)
    step(model, optimizer)
    assert [run.step_values("training.step.number") for run in finish().runs()] == [[1, 2, 3], [4]]


def test_a_new_model_with_a_new_optimizer_is_a_new_run(finish):
    def train(epochs):
        model, optimizer = model_and_optimizer()
        for _ in range(epochs):
            for batch in regression():
                step(model, optimizer, *batch)

    train(1), train(2)
    runs = finish().runs()
    assert [(*counts(run), run.state) for run in runs] == [(3, 10, 1, 0, "completed"), (6, 20, 2, 0, "completed")]


def test_a_new_optimizer_for_the_same_model_is_the_same_run(finish):
    model, _ = model_and_optimizer()
    for layer in (model[2], model[0], model):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        step(model, optimizer), step(model, optimizer)
        del optimizer
    assert counts(finish()) == (6, 24, 0, 0)


def test_training_in_a_thread_beside_one_that_serves(finish):
    model, optimizer = model_and_optimizer()

    def train():
        for batch in regression():
            step(model, optimizer, *batch)
            serving = threading.Thread(target=torch.no_grad()(model), args=[torch.randn(99, 8)])
            serving.start()
            serving.join()

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert counts(finish()) == (3, 10, 1, 0)


def test_the_api_beside_the_hooks_counts_each_step_once(finish):
    model, optimizer = model_and_optimizer()
    traced, losses = otel_train.traced_step(step), []
    for _ in range(2):
        with otel_train.epoch():
            losses += [traced(model, optimizer, x, y) for x, y in otel_train.step_iterator(regression())]
    seen = finish()
    assert counts(seen) == (6, 20, 2, 0)
    assert seen.step_values("training.loss") == losses
    assert {"data", "forward", "backward", "optimizer"} <= set(seen.phases)


def test_the_api_decides_where_a_step_ends_and_the_hooks_fill_in_the_rest(finish):
    model, optimizer = model_and_optimizer()
    for batch in regression():
        with otel_train.step():
            loss = step(model, optimizer, *batch) + learn(optimizer, model[0].weight.sum())
    seen = finish()
    assert counts(seen) == (3, 10, 1, 0)
    assert seen.value("training.loss") == pytest.approx(loss)
    assert {span.parent for span in seen.spans("training.step")} == {seen.span("training.epoch").id}


@pytest.mark.parametrize("when", ["before backward", "after the update"])
def test_logged_values_belong_to_their_own_step_and_epoch(finish, when):
    model, optimizer = model_and_optimizer()
    for epoch in (1, 2):
        for index, (x, _) in enumerate(regression()):
            loss = model(x).mean()
            values = {"loss": 10 * epoch + index, "score": 10 * epoch + index}
            if when == "before backward":
                otel_train.log(values, reduction="mean")
            learn(optimizer, loss)
            if when == "after the update":
                otel_train.log(values, reduction="mean")
        with torch.no_grad():
            for x, _ in regression():
                model(x)
                otel_train.log(loss=epoch, reduction="sum")
    seen = finish()
    assert seen.step_values("training.loss") == [10, 11, 12, 20, 21, 22]
    reduced = [(e["training.scalar.score"], e["training.scalar.evaluation/loss"]) for e in seen.spans("training.epoch")]
    assert reduced == [(11, 3), (21, 6)]


def test_a_layer_called_by_itself_as_well_has_its_parameters_counted_once(finish):
    model, optimizer = model_and_optimizer()
    x = torch.randn(4, 8)
    learn(optimizer, model(x).mean() + model[0](x).mean())
    assert finish().info["training.parameters"] == 81
