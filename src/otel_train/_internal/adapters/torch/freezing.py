"""Notices when a parameter is frozen or unfrozen, so that a model's call need not look at each of them."""

from __future__ import annotations

import functools
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.training import Training
from otel_train._internal.compat.wrappers import skipped_by_warnings
from otel_train._internal.hooks.probe import Probe


class FreezingProbe(Probe):
    name = "watching for frozen parameters"

    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training = training

    def install(self) -> None:
        training, parameter = self._training, torch.nn.Parameter
        if {"requires_grad", "requires_grad_"} & vars(parameter).keys():
            return
        flag, method = torch.Tensor.requires_grad, torch.Tensor.requires_grad_

        def noting(original: Any) -> Any:
            @dynamo.transparent
            @skipped_by_warnings
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if not dynamo.is_tracing():
                    training.freezes += 1
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    wrapping.passing(error)
                    raise

            return wrapper

        # On `Parameter`, so that other tensors are left as they are. Reading the flag runs no Python.
        for name, value in {
            "requires_grad": property(flag.__get__, noting(flag.__set__), doc=flag.__doc__),  # type: ignore[attr-defined]
            "requires_grad_": functools.wraps(method)(noting(method)),
        }.items():
            setattr(parameter, name, value)
            self._undo.append(functools.partial(delattr, parameter, name))
        added = torch.nn.modules.module.register_module_parameter_registration_hook(noting(lambda *_: None))
        self._undo += added.remove, functools.partial(setattr, training, "sees_freezes", False)
        training.sees_freezes = True
