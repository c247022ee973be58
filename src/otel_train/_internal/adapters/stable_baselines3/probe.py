"""Rollouts, evaluations and saves. The first two make the same model calls, and a save writes through a buffer."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from pathlib import PurePath

from otel_train._internal.hooks.checkpoint_files import path_of
from otel_train._internal.hooks.probe import Arguments
from otel_train.adapter import FrameworkProbe, checkpoint, evaluation, rollout


class AlgorithmProbe(FrameworkProbe):
    name = "watching Stable-Baselines3"

    def install(self) -> None:
        common = self.module.common
        for kind in common.on_policy_algorithm.OnPolicyAlgorithm, common.off_policy_algorithm.OffPolicyAlgorithm:
            self.surround(kind, "collect_rollouts", lambda _: rollout())
        self.surround([common.evaluation, common.callbacks], "evaluate_policy", lambda _: evaluation())
        self.surround(common.base_class.BaseAlgorithm, "save", _saving)


def _saving(given: Arguments) -> AbstractContextManager[None]:
    if (path := path_of(given["path"])) is None:
        return contextlib.nullcontext()
    return checkpoint(path if PurePath(path).suffix else f"{path}.zip")
