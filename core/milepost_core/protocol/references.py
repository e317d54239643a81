"""Runs, checkpoints and metrics as people type them."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass

from milepost_core.protocol.aliases import AliasName
from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import NAME, NAME_RULE, Name, brief, nearest_name
from milepost_core.protocol.wire import parse


@dataclass(frozen=True)
class Address:
    """A run, as `project/run`."""

    project: str
    run: str

    @classmethod
    def parse(cls, text: object) -> "Address":
        if not isinstance(text, str):
            raise InvalidRequest(f"a run is named 'project/run', not {brief(text)}")
        project, slash, run = text.strip("/").partition("/")
        if re.fullmatch(f"{NAME}/{NAME}", text):
            return cls(project, run)
        near = f"{nearest_name(project)}/{nearest_name(run)}" if slash else f"default/{nearest_name(project)}"
        raise InvalidRequest(
            f"a run is named 'project/run', not {brief(text)}; {near!r} would do. "
            f"The project's name and the run's name must be {NAME_RULE}"
        )

    def __str__(self) -> str:
        return f"{self.project}/{self.run}"


def parse_ref(ref: str) -> Selector:
    """What follows a checkpoint's `@`: a version, `latest`, `tag:NAME`, `best` or `best:METRIC:max`."""
    if ref.isascii() and ref.isdigit() and len(ref) < 20:
        return parse(Selector, {"version": int(ref)})
    if ref.startswith("tag:"):
        return parse(Selector, {"tag": ref.removeprefix("tag:")})
    if match := re.fullmatch("best:(.+?)(?::(min|max))?", ref):
        return parse(Selector, {"best": True, "metric": match[1], "mode": match[2]})
    if ref in ("latest", "best"):
        return Selector(best=ref == "best")
    raise InvalidRequest(
        f"a checkpoint is a version, 'latest', 'best' or 'tag:NAME', not {ref!r}. "
        "To say what is best, write 'best:METRIC:min' or 'best:METRIC:max'"
    )


def narrowed_by(picked: Selector, more: Selector) -> Selector:
    """What a reference picks, together with what was given beside it."""
    unset = vars(Selector())
    given = {name: value for name, value in vars(more).items() if value != unset[name]}
    for name, value in given.items():
        if getattr(picked, name) not in (unset[name], value):
            raise InvalidRequest(f"name one {name}, in the reference or beside it")
    return dataclasses.replace(picked, **given)


def parse_alias(text: str) -> tuple[str, str] | None:
    """The project and the alias of a name such as `vision@production`. None if it is not of that form."""
    project, at, alias = text.partition("@")
    if not at or "/" in project:
        return None
    return parse(Name, project, "the project"), parse(AliasName, alias, f"the alias in {brief(text)}")


def parse_checkpoint(text: str) -> tuple[Address, Selector]:
    """A name such as `project/run@12`. Without the `@`, it means the latest."""
    run, at, ref = text.partition("@")
    return Address.parse(run), parse_ref(ref if at else "latest")


def parse_metrics(pairs: Iterable[str]) -> dict[str, float]:
    """Metrics as people type them: `loss=0.25` or `loss:0.25`."""
    metrics = {}
    for pair in pairs:
        try:
            name, value = re.split("[:=](?=[^:=]*$)", pair)
            metrics[name.strip()] = float(value)
        except ValueError:
            raise InvalidRequest(f"a metric is given as NAME=NUMBER, not {pair!r}") from None
    return metrics
