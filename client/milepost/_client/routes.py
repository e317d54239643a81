"""The connection to one run."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

from milepost._client.job import Job
from milepost._client.transport import Api, project_path
from milepost_core.protocol.catalog import VISITOR, EntryDetail, Selector
from milepost_core.protocol.references import Address

_T = TypeVar("_T")


@dataclass(frozen=True)
class Link:
    api: Api
    address: Address

    @property
    def project_path(self) -> str:
        return project_path(self.address.project)

    @property
    def path(self) -> str:
        return f"{self.project_path}/runs/{quote(self.address.run, safe='')}"

    def within(self, patience_secs: float) -> "Link":
        return dataclasses.replace(self, api=self.api.within(patience_secs))

    def briefly(self) -> "Link":
        return dataclasses.replace(self, api=self.api.briefly())

    def as_visitor(self, run_id: str | None = None) -> "Link":
        """For writes that say nothing about who holds the run, such as those of another job's spool."""
        run_id = self.api.job.run_id if self.api.job else run_id
        return dataclasses.replace(self, api=self.api.on_behalf_of(Job(self.path, VISITOR, run_id)))

    def call(self, returns: type[_T], method: str, route: str, body: Any = None, **query: Any) -> _T:
        return self.api.call(returns, method, self.path + route, body, **query)

    def find(self, selector: Selector, tensor_names: bool = False) -> EntryDetail:
        filters = dict(vars(selector))
        version, best = filters.pop("version"), filters.pop("best")
        ref = version or ("best" if best else "latest")
        return self.call(EntryDetail, "GET", f"/checkpoints/{ref}", tensor_names=tensor_names, **filters)
