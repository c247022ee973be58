"""Counts the tokens that Transformers' `generate` gives. The core keeps those of a rollout."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.optim.registry import Optimizers
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.readers.tensors import computed
from otel_train._internal.runtime import local


class GenerationProbe(Probe):
    name = "watching generate"

    def __init__(self, optimizers: Optimizers) -> None:
        super().__init__()
        self._optimizers = optimizers

    def install(self) -> None:
        """There is nothing to wrap until the script imports Transformers."""

    def watch(self, module: ModuleType) -> None:
        original = module.GenerationMixin.generate

        @dynamo.transparent
        @stands_for(original)
        def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
            # A draft model generates inside the main one's call.
            watched = not dynamo.is_tracing() and self.on and self._optimizers.known and not self._depth
            if not watched:
                try:
                    return original(model, *args, **kwargs)
                except BaseException as error:
                    wrapping.passing(error)
                    raise
            try:
                self._depth += 1
                result = original(model, *args, **kwargs)
            except BaseException as error:
                wrapping.passing(error)
                raise
            finally:
                self._depth -= 1
            self._count(model, args, kwargs, result)
            return result

        self._depth = 0
        self.replace(module.GenerationMixin, "generate", generate)

    @dynamo.private
    def _count(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        try:
            sequences = result if isinstance(result, torch.Tensor) else getattr(result, "sequences", None)
            if not isinstance(sequences, torch.Tensor) or sequences.dim() != 2:
                return
            if model.config.is_encoder_decoder:
                prompt, start = kwargs.get("decoder_input_ids"), 1
            else:
                prompt, start = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs")), 0
            given = args[1] if len(args) > 1 else kwargs.get("generation_config")
            ends, padding = (
                _ids(name, kwargs, given, model.generation_config) for name in ("eos_token_id", "pad_token_id")
            )
            count = functools.partial(_new_tokens, start if prompt is None else prompt.shape[-1], ends, padding)
            local.thread.emit.generated(computed(count, sequences))
        except Exception as error:
            self.fail(error)


def _ids(name: str, kwargs: dict[str, Any], *configs: Any) -> list[int]:
    values = kwargs.get(name), *(getattr(each, name, None) for each in configs)
    value = next((each for each in values if each is not None), None)
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, int)]


def _new_tokens(prompt_length: int, ends: list[int], padding: list[int], sequences: torch.Tensor) -> float:
    """Each row up to its first end-of-sequence token. One that a stop string has ended is padded with no such token."""
    new = sequences[:, prompt_length:]
    is_end, is_padding = (torch.isin(new, new.new_tensor(ids)) for ids in (ends, padding))
    after_end = is_end.cumsum(1) > is_end
    filled = (is_padding & ~is_end).flip(1).cumprod(1).flip(1).bool()
    return int((~(after_end | (filled & (filled.sum(1, keepdim=True) > 1)))).sum())
