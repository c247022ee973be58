"""What the sinks get of a run's layers, mistakes and fingerprints, and the one question that a rank asks the others."""

from __future__ import annotations

import hmac
from time import perf_counter

from otel_train._internal.core.run import Run
from otel_train._internal.host.job import process_group
from otel_train._internal.host.job.identity import Identity
from otel_train._internal.schema.mistakes import DUPLICATE_DATA
from otel_train._internal.sinks.sink import Digests, Update, mistake_event

_PEERS_ALIVE_SECONDS = 1.0  # after a step. A store whose rank has gone fills stderr with its complaints


class LearningReports:
    def __init__(self, run: Run, identity: Identity) -> None:
        self._run, self._watch, self._identity = run, run.learning, identity
        self._digests_sent = 0
        self._among_ranks: str | None = None
        self._has_asked = False

    def added_to(self, update: Update) -> Update:
        """Under the core's lock."""
        watch, rank = self._watch, self._identity.rank
        found, watch.ledger.unsent = watch.ledger.unsent, []
        layers, watch.layers.unsent = watch.layers.unsent, []
        # A rank with the whole model has the same figures as the first.
        layers = [each for each in layers if each.is_sharded or not rank or self._run.trained.layout.stages]
        events = [mistake_event(each, update.at, rank) for each in found if each.cause in watch.ledger.standing]
        return update._replace(events=[*update.events, *events], layers=layers, digests=self._new_digests())

    def ask_other_ranks(self) -> None:
        """With no lock. Of the ranks that have the same batches, the second to get here reports that."""
        is_moving = perf_counter() - self._run.watchdog.last_progress < _PEERS_ALIVE_SECONDS
        if self._among_ranks and not self._has_asked and is_moving and DUPLICATE_DATA not in self._watch.ledger.skipped:
            self._has_asked = True
            self._watch.shares_batches = process_group.count_in(f"{self._identity.run_id}/{self._among_ranks}") == 2

    def _new_digests(self) -> Digests | None:
        watch, sent = self._watch, self._digests_sent
        self._digests_sent = len(watch.inputs.by_step) + (watch.first_weights is not None)
        if self._digests_sent == sent:
            return None
        self._among_ranks = self._among_ranks or self._fingerprint_among_ranks()
        inputs = dict(list(watch.inputs.by_step.items())[max(0, sent - 1) :])
        return Digests(watch.first_weights, watch.is_sharded, inputs, self._among_ranks)

    def _fingerprint_among_ranks(self) -> str | None:
        """Machines share no secret, so it is short, and of several steps at once. Ranks of other roles get another."""
        inputs, layout, identity = self._watch.inputs, self._run.trained.layout, self._identity
        role = layout.role(identity.rank)
        is_replica = identity.world_size > 1 and (inputs.replicas is not None or layout.is_from_trainer)
        if not (is_replica and layout.sees_batch) or (digest := inputs.of_first_steps()) is None:
            return None
        peers = identity.run_id, inputs.replicas, role and [each and each.place for each in role[1:]]
        return hmac.digest(ascii(peers).encode(), digest, "sha256").hex()[:12]
