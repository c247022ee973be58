"""The rollouts of TRL's online trainers: generation, wherever it runs, and the scoring of what it gave."""

from __future__ import annotations

from otel_train.adapter import FrameworkProbe, rollout


class RolloutProbe(FrameworkProbe):
    name = "watching TRL's rollouts"

    def install(self) -> None:
        trainer = getattr(self.module, "GRPOTrainer", None) or self.module.RLOOTrainer
        self.surround(trainer, "_generate_and_score_completions", lambda _: rollout())
