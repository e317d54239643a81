"""One typed method for each route that reaches across a project's runs."""

from collections.abc import Iterator, Sequence

from milepost._client.routes import ServiceClient, alias_path, project_path
from milepost_core.protocol import wire
from milepost_core.protocol.aliases import Alias, AliasChange, AliasMove, AliasNews
from milepost_core.protocol.audit import AuditEvent
from milepost_core.protocol.catalog import Entry, Mode, Run
from milepost_core.protocol.fields import MAX_BATCH, Id
from milepost_core.protocol.search import RunFilter, RunOrder
from milepost_core.protocol.tokens import Grant, IssuedToken, NewToken, Token
from milepost_core.protocol.webhooks import AddedWebhook, FailedDelivery, NewWebhook, Webhook

_ALL, _BY_NAME = RunFilter(), RunOrder()


class ProjectClient(ServiceClient):
    def __init__(self, service: ServiceClient, name: str) -> None:
        """It shares the connections of `service`."""
        vars(self).update(vars(service))
        self.name, self._path = name, project_path(name)

    def runs(
        self,
        wanted: RunFilter = _ALL,
        order: RunOrder = _BY_NAME,
        metrics: Sequence[str] = (),
        page: int | None = None,
    ) -> Iterator[Run]:
        query = wanted.query() | vars(order) | {"metric": metrics}
        return self._pages(Run, f"{self._path}/runs", min(page or MAX_BATCH, MAX_BATCH), **query)

    def best(self, wanted: RunFilter, metric: str, mode: Mode) -> Entry:
        return self._call(Entry, "GET", f"{self._path}/best", metric=metric, mode=mode, **wanted.query())

    def delete(self, force: bool) -> None:
        self._delete(self._path, force=force)

    def audit_log(self) -> Iterator[AuditEvent]:
        return self._pages(AuditEvent, f"{self._path}/audit")

    # Aliases.

    def aliases(self) -> Iterator[Alias]:
        return self._pages(Alias, f"{self._path}/aliases")

    def move_alias(self, name: str, wanted: AliasChange) -> Alias:
        return self._call(Alias, "PUT", alias_path(self.name, name), wanted)

    def remove_alias(self, name: str, expected: str | None) -> None:
        self._delete(alias_path(self.name, name), expected=expected)

    def alias_history(self, name: str) -> Iterator[AliasMove]:
        return self._pages(AliasMove, f"{alias_path(self.name, name)}/history")

    def follow_alias(self, name: str, after: int, wait_secs: float) -> Alias | None:
        path = f"{alias_path(self.name, name)}/follow"
        return self.waiting(wait_secs)._call(AliasNews, "GET", path, after=after, wait_secs=wait_secs).alias

    # Webhooks.

    def add_webhook(self, wanted: NewWebhook) -> AddedWebhook:
        return self._call(AddedWebhook, "POST", f"{self._path}/webhooks", wanted)

    def webhooks(self) -> Iterator[Webhook]:
        return self._pages(Webhook, f"{self._path}/webhooks")

    def remove_webhook(self, webhook_id: str) -> None:
        self._delete(f"{self._path}/webhooks/{_id(webhook_id)}")

    def webhook_failures(self) -> Iterator[FailedDelivery]:
        return self._pages(FailedDelivery, f"{self._path}/webhooks/failures")

    # Tokens.

    def issue_token(self, wanted: NewToken) -> IssuedToken:
        return self._call(IssuedToken, "POST", f"{self._path}/tokens", wanted)

    def grant_role(self, token_id: str, wanted: Grant) -> Token:
        return self._call(Token, "PUT", f"{self._path}/tokens/{_id(token_id)}", wanted)

    def tokens(self) -> Iterator[Token]:
        return self._pages(Token, f"{self._path}/tokens")

    def revoke_token(self, token_id: str) -> None:
        self._delete(f"{self._path}/tokens/{_id(token_id)}")


def _id(given: str) -> str:
    checked: str = wire.parse(Id, given, "the id")
    return checked
