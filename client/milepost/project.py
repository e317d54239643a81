"""The project: what reaches across its runs."""

import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from milepost._client.job import new_id
from milepost._client.projects import ProjectClient
from milepost._client.routes import ServiceClient
from milepost._client.settings import endpoint
from milepost._state import labels as documents
from milepost.entry import CheckpointEntry
from milepost.entry import reference as name_of
from milepost_core.protocol import wire
from milepost_core.protocol.aliases import Alias, AliasChange, AliasMove
from milepost_core.protocol.audit import AuditEvent
from milepost_core.protocol.catalog import Entry, Mode, Run, RunState, Selector
from milepost_core.protocol.fields import MetricName, Seconds, Version
from milepost_core.protocol.following import MAX_WAIT_SECS
from milepost_core.protocol.search import By, Order, RunFilter, RunOrder, leaves
from milepost_core.protocol.webhooks import AddedWebhook, FailedDelivery, NewWebhook, Webhook


class Project:
    """Finds a project's runs and best checkpoints, and manages its aliases and webhooks.

        project = Project("vision")
        project.set_alias("production", project.best("val_acc", "max", labels=["sweep"]))

    `url` and `token` are as for `ExperimentRun`. Making one asks the service nothing. Any call may raise
    `NotFound` if there is no such project, `AuthError` or `ServiceUnavailable`, and a wrong argument raises
    `InvalidRequest`.
    """

    def __init__(self, name: str, *, url: str | None = None, token: str | None = None) -> None:
        self._client = ProjectClient(ServiceClient(endpoint(url, token)), name)
        self.name = name

    def __repr__(self) -> str:
        return f"Project({self.name!r}, url={self._client.url!r})"

    def runs(
        self,
        *,
        state: RunState | Iterable[RunState] | None = None,
        config: Mapping[str, Any] | None = None,
        labels: str | Iterable[str] | None = None,
        diverged: bool | None = None,
        sort: str | None = None,
        by: By | None = None,
        order: Order | None = None,
        metrics: str | Iterable[str] | None = None,
        limit: int | None = None,
    ) -> list[Run]:
        """The runs that match, by name.

            project.runs(state="finished", config={"optimizer.lr": 0.01}, sort="val_acc", by="max")

        Args:
            state: One state, or several of which a run has any.
            config: Settings that a run must have. A key may be dotted.
            labels: Labels that a run must all have.
            diverged: Only the runs that have diverged, or with False that have not.
            sort, by, order: Sort by a metric's "last", "min" or "max" value. The lowest comes first, or with
                "max" the highest, unless `order` is "asc" or "desc". Runs without it come last.
            metrics: The metrics to give in each run's `metrics`, beside `sort`.
            limit: The most runs to return.

        Raises:
            InvalidRequest: No run of the project has the metric.
        """
        ordered = wire.parse(RunOrder, {"sort": sort, "by": by, "order": order})
        names = wire.parse(list[MetricName], _listed(metrics), "metrics")
        count = wire.parse(Version | None, limit, "limit")
        found = self._client.runs(_filter(state, config, labels, diverged), ordered, names, count)
        return list(itertools.islice(found, count))

    def best(
        self,
        metric: str,
        mode: Literal["min", "max"],
        *,
        state: RunState | Iterable[RunState] | None = None,
        config: Mapping[str, Any] | None = None,
        labels: str | Iterable[str] | None = None,
        diverged: bool | None = None,
    ) -> CheckpointEntry:
        """The best checkpoint of the runs that match. The filters are those of `runs`.

        Raises:
            CheckpointNotFound: None of their checkpoints has a value for the metric.
        """
        ranking = wire.parse(MetricName, metric, "metric"), wire.parse(Mode, mode, "mode")
        return self._lazy(self._client.best(_filter(state, config, labels, diverged), *ranking))

    def set_alias(self, name: str, reference: str | Entry, *, expected: str | Entry | None = None) -> Alias:
        """Make `project@name` mean one checkpoint, which then cannot be deleted.

        Args:
            reference: An entry, or a name such as `project/run@12` or `project/run@best`.
            expected: Move it only if it names this checkpoint now or, with "none", does not exist.

        Raises:
            Conflict: It is not where `expected` says. Nothing has changed.
        """
        return self._move(name, checkpoint=_spelt(reference), expected=_spelt(expected))

    def rollback_alias(self, name: str, *, expected: str | Entry | None = None) -> Alias:
        """Move it to the checkpoint that it named before its last move. It raises as `set_alias` does."""
        return self._move(name, rollback=True, expected=_spelt(expected))

    def remove_alias(self, name: str, *, expected: str | Entry | None = None) -> None:
        """Remove it. Its history stays, and retention may then delete its checkpoint."""
        self._client.remove_alias(name, _spelt(expected))

    def aliases(self) -> dict[str, Alias]:
        """Each alias by its name."""
        return {alias.name: alias for alias in self._client.aliases()}

    def alias_history(self, name: str) -> list[AliasMove]:
        """Its moves, oldest first, with who made each and when."""
        return list(self._client.alias_history(name))

    def follow_alias(self, name: str, *, timeout: float | None = None) -> Iterator[CheckpointEntry]:
        """Yield the checkpoint that it names, and then each that it moves to. It never ends by itself.

        Of moves that come while the caller is busy, it yields only the last. While the alias does not exist,
        it waits. It raises `TimeoutError` if nothing has come for `timeout` seconds.
        """
        secs = math.inf if timeout in (None, math.inf) else wire.parse(Seconds, timeout, "timeout")
        number, deadline = 0, time.monotonic() + secs
        while True:
            left = max(deadline - time.monotonic(), 0)
            if alias := self._client.within(left).follow_alias(name, number, min(left, MAX_WAIT_SECS)):
                client, picked = self._client.checkpoint(alias.checkpoint)
                yield self._lazy(client.find(picked))
                number, deadline = alias.number, time.monotonic() + secs
            elif time.monotonic() >= deadline:
                raise TimeoutError(f"{self.name}@{name} has not moved for {secs:g} s")

    def add_webhook(self, url: str, *, events: str | Iterable[str] | None = None) -> AddedWebhook:
        """Have the service send these events, by default all, to a URL. The result has the signing `secret`.

        This and the other calls on webhooks need the admin role.

        Raises:
            InvalidRequest: The service's operator has not listed the host in MILEPOST_WEBHOOK_HOSTS.
        """
        given = {"url": url, "events": None if events is None else _listed(events)}
        return self._client.add_webhook(wire.parse(NewWebhook, given))

    def webhooks(self) -> list[Webhook]:
        """The webhooks, without their secrets."""
        return list(self._client.webhooks())

    def remove_webhook(self, webhook: str | Webhook) -> None:
        """Remove a webhook, or the one with that id or URL, with the messages that wait for it."""
        if isinstance(webhook, str) and "/" in webhook:
            webhook = next((each for each in self.webhooks() if each.url == webhook), "no-such-url")
        self._client.remove_webhook(webhook.id if isinstance(webhook, Webhook) else webhook)

    def webhook_failures(self) -> list[FailedDelivery]:
        """The messages that have been tried and have not arrived, oldest first."""
        return list(self._client.webhook_failures())

    def audit_log(self) -> list[AuditEvent]:
        """Deletions, rewinds, and changes to aliases, tokens and webhooks, oldest first. For admins."""
        return list(self._client.audit_log())

    def delete(self, force: bool = False) -> None:
        """Delete the project with all its runs, for good, and revoke its tokens. It needs the admin role.

        Raises:
            Conflict: It has an alias or a tag, or a fork in another project needs it, and `force` is False.
        """
        self._client.delete(bool(force))

    def _move(self, name: str, **change: Any) -> Alias:
        return self._client.move_alias(name, wire.parse(AliasChange, {**change, "id": new_id()}))

    def _lazy(self, entry: Entry) -> CheckpointEntry:
        client, _ = self._client.checkpoint(name_of(entry))
        return CheckpointEntry._lazy(
            entry, functools.partial(client.find, Selector(version=entry.version), True)
        )


def _listed(given: object) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]


def _filter(state: object, config: object, labels: object, diverged: object) -> RunFilter:
    settings = {} if config is None else documents.document(config, "config")
    given = {"states": _listed(state), "labels": _listed(labels), "diverged": diverged}
    return wire.parse(RunFilter, given | {"config": {key: [value] for key, value in leaves(settings)}})


def _spelt(checkpoint: str | Entry | None) -> str | None:
    return name_of(checkpoint) if isinstance(checkpoint, Entry) else checkpoint
