"""Which entries a `Retention` keeps, and why. A pure function of what it is given."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from milepost_core.protocol.catalog import Retention, Verdict

SUPERSEDED_SECS = 7 * 86400
UNRANKED = "no checkpoint has a value for the metric of keep_best"


@dataclass(frozen=True, slots=True)
class Candidate:
    version: int
    attempt: int
    step: int | None
    created_at: float
    superseded_at: float | None
    tagged: bool
    damaged: bool
    score: float | None
    name: str | None = None
    # The forks that would resume from it.
    forks: Sequence[str] = ()
    # The metric comes after the save, by the log or by an update, and has not come for this one.
    awaits_score: bool = False
    # Its job was displaced, and may still get the run back.
    contested: bool = False
    # When the last hold of a follower that has not finished with it lapses, unless that is renewed.
    held_until: float = 0
    # The aliases that name it; and those that named it before their last move, with the time of that.
    aliases: Sequence[str] = ()
    former_aliases: Sequence[tuple[str, float]] = ()

    @property
    def save_point(self) -> Hashable:
        """Entries that share a step stay or go together, unless a resume has come between them."""
        if self.step is None:
            return self.version
        return self.step, self.attempt if self.superseded_at else None


def judge(
    candidates: Sequence[Candidate], rules: Retention, last_healthy: int | None, now: float
) -> tuple[list[Verdict], float | None]:
    """A verdict for each candidate (oldest first), and when one of them may next change by age alone."""
    reasons: dict[Hashable, dict[str, None]] = defaultdict(dict)
    own: dict[int, list[str]] = defaultdict(list)
    due = math.inf
    for candidate, reason, until in _claims(candidates, rules, last_healthy):
        if until > now:
            own[candidate.version].append(reason)
            reasons[candidate.save_point][reason] = None
            due = min(due, until)

    verdicts = []
    for candidate in candidates:
        keep = candidate.save_point in reasons
        if keep:
            shared = (
                f"shares its step with one that is: {reason}" for reason in reasons[candidate.save_point]
            )
            why = own[candidate.version] or list(shared)
        else:
            why = ["superseded more than seven days ago" if candidate.superseded_at else "no rule keeps it"]
        verdicts.append(Verdict(candidate.version, candidate.step, keep, why))
    return verdicts, None if due == math.inf else due


def _claims(
    candidates: Sequence[Candidate], rules: Retention, last_healthy: int | None
) -> Iterator[tuple[Candidate, str, float]]:
    """Each reason to keep a candidate, and until when it holds."""
    forever = math.inf
    history = [candidate for candidate in reversed(candidates) if not candidate.superseded_at]
    unranked = rules.keep_best and all(candidate.score is None for candidate in history)
    for candidate in candidates:
        if rules.keeps_everything():
            yield candidate, "the run keeps everything", forever
        if candidate.tagged:
            yield candidate, "tagged", forever
        for alias in candidate.aliases:
            yield candidate, f"the alias {alias} names it", forever
        for alias, moved_at in candidate.former_aliases:
            yield candidate, f"the alias {alias} may be rolled back to it", moved_at + SUPERSEDED_SECS
        for fork in candidate.forks:
            yield candidate, f"the fork {fork} has yet to save", forever
        if candidate.contested:
            yield candidate, "its job may still get the run back", forever
        if candidate.held_until:
            yield candidate, "a follower holds it", candidate.held_until
        if unranked:
            yield candidate, UNRANKED, forever
        if candidate.superseded_at:
            yield (
                candidate,
                "superseded within the last seven days",
                candidate.superseded_at + SUPERSEDED_SECS,
            )

    if history:
        yield history[0], "the latest", forever
    furthest = max((c for c in history if c.step is not None), key=lambda c: c.step or 0, default=None)
    if furthest and furthest is not history[0]:
        yield furthest, "at the highest step", forever
    if (undamaged := next((c for c in history if not c.damaged), None)) and undamaged is not history[0]:
        yield undamaged, "the newest undamaged checkpoint", forever
    # A job killed between saving its model and its optimizer needs both from the step before.
    newest, two_newest = _leading(history, 1), _leading(history, 2)
    previous = [candidate for candidate in two_newest if candidate.save_point != newest[0].save_point]
    if len({c.name for c in previous}) > len({c.name for c in newest}):
        yield previous[0], "the latest step has fewer parts so far", forever
    if healthy := next((c for c in history[1:] if c.version == last_healthy), None):
        yield healthy, "the last healthy checkpoint", forever
    for candidate in _leading(history, rules.keep_last):
        yield candidate, f"among the last {rules.keep_last}", forever
    sign = 1 if rules.mode == "min" else -1
    ranked = sorted((c for c in history if c.score is not None), key=lambda c: sign * (c.score or 0))
    for candidate in _leading(ranked, rules.keep_best):
        yield candidate, f"among the best {rules.keep_best} by {rules.metric}", forever
    for candidate in history:
        if candidate.awaits_score:
            yield candidate, f"its {rules.metric} may yet be logged or added", forever
        if (
            rules.keep_every_steps
            and candidate.step is not None
            and candidate.step % rules.keep_every_steps == 0
        ):
            yield candidate, f"at a multiple of {rules.keep_every_steps} steps", forever
        if rules.keep_within_secs is not None:
            until = candidate.created_at + rules.keep_within_secs
            yield candidate, f"saved within the last {rules.keep_within_secs:g} seconds", until


def _leading(ordered: Sequence[Candidate], count: int | None) -> list[Candidate]:
    """The candidates that belong to the first `count` save points."""
    points = set(list(dict.fromkeys(candidate.save_point for candidate in ordered))[: count or 0])
    return [candidate for candidate in ordered if candidate.save_point in points]
