"""Checks for ranks that disagree: on which collective comes next, or on the weights that they should share."""

from __future__ import annotations

import math
from collections import defaultdict

from otel_train._internal.diagnosis.activity import Activity, activities, groups
from otel_train._internal.diagnosis.causes import is_victim
from otel_train._internal.diagnosis.findings import Finding, blame, rank_and_host
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.runs import RecordedRun, ranks_in_words
from otel_train._internal.schema import thresholds
from otel_train._internal.schema.record_format import Replica

_ROOTED = "broadcast", "scatter", "gather", "reduce"
_DESYNC_ADVICE = (
    "Give every rank the same number of batches, or use DDP's join(); and look for a collective that some ranks skip."
)
_REPLICA_ADVICE = (
    "Call the DDP wrapper and not its .module, leave no_sync() before each update, "
    "and give every rank the same optimizer settings and checkpoint."
)


def desynchronized(run: RecordedRun) -> Finding | None:
    found = activities(run)
    if (
        len(found) < run.world_size
        or run.unheard()
        or not any(each.waits_long or is_victim(each.rank) for each in found)
    ):
        return None
    if not (sides := _by_loop(found) or _by_collective(found)):
        return None
    smallest, largest = min(sides, key=len), max(sides, key=len)
    minority = [each for side in sides if side is not largest for each in side]
    if len(smallest) == len(largest):  # an even split names only ranks that have left their loop early
        minority = smallest if _has_left(smallest[0]) else []
    ranks, step = [each.rank for each in minority], max(each.step for each in found)
    who = f": {rank_and_host(*ranks)} against the rest" if ranks else "; the evidence names no rank"
    evidence = [group.text for group in groups(found)[:6]]
    if left := [each.rank for each in found if _has_left(each) and len(sides) == 2 and each in sides[0]]:
        evidence.insert(0, f"{ranks_in_words(left).capitalize()} left the loop after step {left[0].latest.step:,}")
    location = minority[0].location if minority else None
    return blame(ranks, f"Out of step at step {step:,}{who}", evidence, _DESYNC_ADVICE, step=step, location=location)


def _has_left(each: Activity) -> bool:
    return _ended_after_loop(each) or bool(each.still and each.still.left_loop)


def _ended_after_loop(each: Activity) -> bool:
    """One that closes its connections makes its peers fail, and the launcher may then stop it before its own end."""
    return each.state == "completed" or bool(each.rank.end and each.rank.end.left_loop and not each.is_long)


def _by_loop(found: list[Activity]) -> list[list[Activity]]:
    """Some have left the loop, and the others are held up in a step that those never began."""
    left = [each for each in found if _has_left(each) and (_ended_after_loop(each) or each.waits_long)]
    rest = [each for each in found if not _has_left(each)]
    held_up = all(each.waits_long or is_victim(each.rank) or each.rank.state == "interrupted" for each in rest)
    if not (left and rest and held_up) or len(left) + len(rest) < len(found):
        return []
    in_a_step = any(_is_in_a_step(each) for each in rest)
    behind = max(each.rank.latest.steps for each in left) <= min(each.rank.latest.steps for each in rest)
    return [left, rest] if in_a_step and behind else []


def _is_in_a_step(each: Activity) -> bool:
    if each.waits_long:
        return True
    return is_victim(each.rank) and each.rank.end is not None and each.rank.end.phase in ("data", "forward", "backward")


def _by_collective(found: list[Activity]) -> list[list[Activity]]:
    """All are waiting, and those at one place of one group have called different collectives there."""
    at_place: defaultdict[tuple[str, int], defaultdict[str, list[Activity]]] = defaultdict(lambda: defaultdict(list))
    for each in found:
        if not each.waits_long:
            return []
        if (call := each.collective) and call.name and call.group is not None and call.sequence is not None:
            at_place[call.group, call.sequence][call.name].append(each)
    for (group, sequence), by_name in at_place.items():
        if len(by_name) > 1:
            # A rank that has got further took part in the one call that need not wait for every rank.
            rooted = [side for name, side in by_name.items() if name in _ROOTED]
            for (other_group, later), others in at_place.items() if len(rooted) == 1 else ():
                if other_group == group and later > sequence:
                    rooted[0] += [each for side in others.values() for each in side]
            return list(by_name.values())
    return []


def replicas_differ(run: RecordedRun) -> Finding | None:
    for looks in _looks(run):
        first, last = looks[0], looks[-1]
        ranks = [rank for rank in first if rank in last]
        changing = all(first[rank].sums != last[rank].sums or not last[rank].sums for rank in ranks)
        if first is last or not ranks or not changing:
            continue
        if all(first[rank].collectives == last[rank].collectives for rank in ranks):
            updates = first[ranks[0]].updates, last[ranks[0]].updates
            evidence = ["No rank took part in a collective from update {:,} to update {:,}".format(*updates)]
            return Finding("The replicas never exchange gradients", evidence, _REPLICA_ADVICE)
        if len(sides := _by_weights(last)) > 1:
            since = next(iter(next(look for look in looks if len(_by_weights(look)) > 1).values())).updates
            odd = [rank for side in sides[1:] for rank in side] if len(sides[0]) > len(last) / 2 else []
            evidence = [f"Sampled weights first differed after update {since:,}, and still did at the last check"]
            headline = "The replicas' weights differ" + (f": {rank_and_host(*odd)} from the rest" if odd else "")
            return blame(odd, headline, evidence, _REPLICA_ADVICE)
    return None


def why_replicas_are_unchecked(run: RecordedRun) -> str | None:
    if any(len(looks) > 1 for looks in _looks(run)):
        return None
    return "it needs two ranks and eight updates under plain DDP"


def _looks(run: RecordedRun) -> list[list[dict[Rank, Replica]]]:
    """For each group of replicas, the looks that two or more of them took after the same update, in order."""
    found: defaultdict[int, defaultdict[int, dict[Rank, Replica]]] = defaultdict(lambda: defaultdict(dict))
    for rank in run.ranks:
        for look in rank.replicas:
            found[look.group][look.updates][rank] = look
    by_group = ([group[updates] for updates in sorted(group) if _are_level(group[updates])] for group in found.values())
    return [looks for looks in by_group if looks]


def _are_level(look: dict[Rank, Replica]) -> bool:
    """A rank that also trains a probe of its own has more updates, and so is behind at the same count."""
    return len(look) > 1 and len({each.collectives for each in look.values()}) == 1


def _by_weights(look: dict[Rank, Replica]) -> list[list[Rank]]:
    """The largest side first."""
    sides: list[list[Rank]] = []
    for rank, seen in look.items():
        side = next((each for each in sides[:8] if _agree(look[each[0]], seen)), None)
        sides.append([rank]) if side is None else side.append(rank)
    return sorted(sides, key=len, reverse=True)


def _agree(first: Replica, second: Replica) -> bool:
    """One tensor of several may differ by design, as a codebook that each rank updates in its forward pass does."""
    pairs = [(a, b) for a, b in zip(first.sums, second.sums, strict=False) if a is not None and b is not None]
    differing = sum(not math.isclose(*pair, rel_tol=thresholds.REPLICA_TOLERANCE) for pair in pairs)
    return not differing or differing < len(pairs) / 2
