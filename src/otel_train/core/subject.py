"""What is being trained: the models, their devices and the optimizers."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping

from otel_train.core.facts import Attribute, Call, Devices, Optimizer
from otel_train.core.later import Reading

MAX_OPTIMIZERS = 4
MAX_GROUPS = 8
_MAX_REMEMBERED = 1024


class Subject:
    def __init__(self) -> None:
        self.framework: str | None = None
        self.devices: Devices | None = None
        self.accelerated = False
        self.compute_type: str | None = None
        self.why_no_flops: str | None = None
        self.declared_parameters: int | None = None
        self.hyperparameters: dict[str, Attribute] = {}
        self._rates: dict[Optimizer, list[Reading | None]] = {}
        self._parameters: dict[int, Mapping[int, int]] = {}  # by model; one may be a part of another
        self._parameter_count: int | None = None
        self._most_flops = -1.0

    @property
    def parameters(self) -> int | None:
        if self._parameter_count is None:
            self._parameter_count = sum(ChainMap(*map(dict, self._parameters.values())).values())
        return self.declared_parameters or self._parameter_count or None

    def add_call(self, call: Call) -> None:
        self.why_no_flops = call.why_no_flops or self.why_no_flops
        new = call.parameters is not self._parameters.get(call.model) and len(self._parameters) < _MAX_REMEMBERED
        if new and call.grad and call.optimized and call.parameters:
            self._parameters[call.model], self._parameter_count = call.parameters, None
        if call.devices is not None and (call.flops or 0.0) > self._most_flops:
            self._most_flops = call.flops or 0.0
            self.devices, self.compute_type = call.devices, call.compute_type
            self.accelerated = self.accelerated or call.devices.accelerated

    def add_update(self, optimizer: Optimizer, rates: list[Reading | None]) -> bool:
        """Note the rates that an update used, and say whether it was that optimizer's first."""
        first = optimizer not in self._rates
        if first:
            index = len(self._rates)
            if index >= _MAX_REMEMBERED:
                return False
            self.framework = optimizer.framework
            if self.devices is None and optimizer.devices is not None:  # no model call was seen
                self.devices, self.accelerated = optimizer.devices, optimizer.devices.accelerated
            if index < MAX_OPTIMIZERS:
                for name, value in optimizer.hyperparameters.items():
                    self.hyperparameters.setdefault(f"optimizer.{index}.{name}", value)
        self._rates[optimizer] = rates
        return first

    def learning_rates(self) -> dict[tuple[int, int], Reading | None]:
        return {
            (index, group): rate
            for index, rates in zip(range(MAX_OPTIMIZERS), self._rates.values(), strict=False)
            for group, rate in enumerate(rates[:MAX_GROUPS])
        }
