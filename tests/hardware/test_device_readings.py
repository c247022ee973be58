"""Losses on an accelerator. Without one, meta tensors stand in: any attempt to wait for their value raises."""

import torch

import otel_train
from otel_train.readings import tensors


class Event:
    done = False

    def query(self):
        return self.done


def test_values_are_taken_when_the_device_has_delivered_them_and_not_before(finish, monkeypatch):
    queued = []

    def start_copy(_):
        queued.append((Event(), torch.tensor(-1.0)))
        return queued[-1]

    def deliver(number):
        event, copy = queued[number]
        copy.fill_(number + 1)
        event.done = True

    monkeypatch.setattr(tensors, "start_copy", start_copy)
    train = otel_train.traced_step(lambda: torch.empty((), device="meta"))
    for number in range(6):
        train()
        if number >= 3:
            deliver(number - 3)
    for number in range(3, 6):
        deliver(number)
    assert finish().step_values("training.loss") == [1, 2, 3, 4, 5, 6]


def test_a_device_that_cannot_be_read_freely_gives_no_loss(finish):
    otel_train.traced_step(lambda: torch.empty((), device="meta"))()
    seen = finish()
    assert (seen.value("training.steps"), seen.value("training.loss")) == (1, None)
