"""What is being trained: the models, their devices and the optimizers."""

from __future__ import annotations

from collections.abc import Mapping

from otel_train._internal.core.facts import Attribute, Call, Devices, Memory, Optimizer, Parameter
from otel_train._internal.core.pending import Value
from otel_train._internal.core.steps.layout import Layout
from otel_train._internal.schema.mistakes import NO_GRADIENTS, ZERO_RATE
from otel_train._internal.schema.thresholds import VANISHED_RATE_SHARE

MAX_OPTIMIZERS = 4
MAX_GROUPS = 8
_MAX_RATES = 16
_MAX_REMEMBERED = 1024


class Trained:
    def __init__(self) -> None:
        self.framework: str | None = None
        self.loss_source = "backward"  # of a loss that only the hooks have seen
        self.devices: Devices | None = None
        self.accelerated = False
        self.compute_type: str | None = None
        self.why_no_flops: str | None = None
        self.declared_parameters: Parameter | None = None
        self.layout = Layout()
        self.memory: Memory | None = None
        self.inert: str | None = None  # why the latest update of every optimizer could change nothing
        self.vanished_rate = 0.0  # a learning rate up to this is as good as 0
        self.optimizer_created = 0.0  # the first to make an update
        self.first_optimizer: Optimizer | None = None
        self.hyperparameters: dict[str, Attribute] = {}
        self._rates: dict[Optimizer, list[Value | None]] = {}
        self._without_gradients: set[Optimizer] = set()
        self._parameters: dict[int, Parameter] = {}
        self._latest: dict[int, Mapping[int, Parameter]] = {}  # by model; one may be a part of another
        self._tied: set[int] = set()  # that another stage counts
        self._total: Parameter | None = None
        self._updated_by_hand = False
        self._most_flops = -1.0

    @property
    def parameters(self) -> Parameter | None:
        if self._total is None and self._parameters:
            found = {key: each for key, each in self._parameters.items() if key not in self._tied}
            # A model whose layers are called one by one may have more, such as a policy's log of its deviation.
            for optimizer in self._rates if self.layout.stages is None else ():
                if not found.keys().isdisjoint(optimizer.parameters):
                    found = {**optimizer.parameters, **found}
            self._total = Parameter(*map(sum, zip(Parameter(0, 0), *found.values(), strict=True)))
        return self.declared_parameters or self._total

    def leave_out(self, parameter: int) -> None:
        self._tied.add(parameter)
        self._total = None

    def index_of(self, optimizer: Optimizer) -> int | None:
        return next(
            (index for index, each in zip(range(MAX_OPTIMIZERS), self._rates, strict=False) if each is optimizer), None
        )

    def add_call(self, call: Call) -> None:
        self.why_no_flops = call.why_no_flops or self.why_no_flops
        new = call.parameters is not self._latest.get(call.model) and len(self._latest) < _MAX_REMEMBERED
        if new and call.grad and call.optimized and call.parameters:
            self._latest[call.model], self._total = call.parameters, None
            self.layout.tensor = call.share or self.layout.tensor
            for key, parameter in call.parameters.items():  # a GAN may freeze each half in turn
                self._parameters[key] = max(parameter, self._parameters.get(key, parameter))
        if call.devices is not None and call.forward_flops > self._most_flops:
            self._most_flops = call.forward_flops
            self.devices, self.compute_type = call.devices, call.compute_type
            self.accelerated = self.accelerated or call.devices.accelerated

    def set_memory(self, memory: Memory) -> None:
        self.memory = memory

    def add_update(self, optimizer: Optimizer, rates: list[Value | None]) -> bool:
        """Note the rates that an update used, and say whether it was that optimizer's first."""
        if optimizer.by_hand:  # it has no rates, and takes no index from a later optimizer
            first, self._updated_by_hand, self.framework = not self._updated_by_hand, True, optimizer.framework
            return first
        first = optimizer not in self._rates
        if first:
            self._total = None
            index = len(self._rates)
            if index >= _MAX_REMEMBERED:
                return False
            self.framework, self.loss_source = optimizer.framework, optimizer.loss_source
            self.first_optimizer = self.first_optimizer or optimizer
            self.optimizer_created = self.optimizer_created or optimizer.created
            if self.devices is None and optimizer.devices is not None:  # no model call was seen
                self.devices, self.accelerated = optimizer.devices, optimizer.devices.accelerated
            if index < MAX_OPTIMIZERS:
                for name, value in optimizer.hyperparameters.items():
                    self.hyperparameters.setdefault(f"optimizer.{index}.{name}", value)
        self._rates[optimizer] = rates
        is_low = bool(rates) and self._has_vanished(rates[0])
        if rates and type(rate := rates[0]) is float and self.vanished_rate < rate * VANISHED_RATE_SHARE < 1:
            self.vanished_rate = rate * VANISHED_RATE_SHARE
        self.inert = self._why_inert() if self._without_gradients or is_low else None
        return first

    def set_gradients(self, optimizer: Optimizer, has_any: bool) -> None:
        (self._without_gradients.discard if has_any else self._without_gradients.add)(optimizer)

    def _has_vanished(self, rate: Value | None) -> bool:
        return isinstance(rate, int | float) and abs(rate) <= self.vanished_rate

    def _why_inert(self) -> str | None:
        with_gradients = [rates for each, rates in self._rates.items() if each not in self._without_gradients]
        if not with_gradients:
            return NO_GRADIENTS
        # Further groups' rates are not read.
        all_zero = all(len(rates) < MAX_GROUPS and all(map(self._has_vanished, rates)) for rates in with_gradients)
        return ZERO_RATE if all_zero else None

    def learning_rates(self) -> dict[tuple[int, int], Value | None]:
        rates = (
            ((index, group), rate)
            for index, rates in zip(range(MAX_OPTIMIZERS), self._rates.values(), strict=False)
            for group, rate in enumerate(rates[:MAX_GROUPS])
        )
        return dict(sorted(rates, key=lambda each: each[0][::-1])[:_MAX_RATES])  # each optimizer's first groups
