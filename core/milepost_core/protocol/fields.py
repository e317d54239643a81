"""The rules for single fields. Client and service enforce them with this same code."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from milepost_core.protocol.errors import InvalidRequest

MAX_INT = 2**63 - 1
MAX_TAGS = 100
MAX_METRICS = 1000
MAX_BATCH = 1000
MAX_BODY_VALUES = 1_000_000
MAX_DOCUMENT_BYTES = 1 << 20


class Rule:
    """A condition on a field, for use in `Annotated`, with the JSON Schema keywords that describe it."""

    def __init__(self, holds: Callable[[Any], object], expected: str, **schema: Any) -> None:
        self._holds, self._expected, self._schema = holds, expected, schema

    def check(self, value: Any) -> Any:
        if not self._holds(value):
            raise InvalidRequest(f"must be {self._expected}, not {brief(value)}")
        return value

    # Pydantic calls these two in the service. Its schemas are plain dicts, so the client need not have it.
    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> dict[str, Any]:
        function = {"type": "no-info", "function": self.check}
        schema = handler(source)
        if schema["type"] == "list":  # or a million wrong items would make a million errors
            schema = {**schema, "fail_fast": True}
        return {"type": "function-after", "function": function, "schema": schema}

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), **self._schema}


def brief(value: object) -> str:
    if type(value) is int and abs(value) > 1e30:
        return f"an integer of {value.bit_length()} bits"
    try:
        text = repr(value)
    except RecursionError:
        return f"a deeply nested {type(value).__name__}"
    return shortened(text, 60)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def printable(text: str) -> str:
    """Text that both JSON and SQL can hold."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def between(low: int, high: int) -> Rule:
    expected = f"a whole number from {low} " + ("up, within 63 bits" if high == MAX_INT else f"to {high}")
    return Rule(lambda number: low <= number <= high, expected, minimum=low, maximum=high)


def at_most(count: int) -> Rule:
    return Rule(lambda items: len(items) <= count, f"at most {count} items", maxItems=count)


def _matching(pattern: str, expected: str, rule: type[Rule] = Rule) -> Rule:
    return rule(re.compile(pattern).fullmatch, expected, pattern=f"^{pattern}$")


def _text(limit: int) -> Rule:
    printable = re.compile(f"[^\x00-\x1f\x7f\ud800-\udfff]{{1,{limit}}}")
    expected = f"1 to {limit} characters, none of them a control character"
    return Rule(printable.fullmatch, expected, minLength=1, maxLength=limit)


class _NameRule(Rule):
    def check(self, value: Any) -> Any:
        try:
            return super().check(value)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error}; {nearest_name(value)!r} would do") from None


def nearest_name(text: str) -> str:
    return re.sub(r"[^\w.,:=+-]+", "-", text[:1024]).lstrip(".,:=+-")[:128].rstrip("-") or "unnamed"


# Project, run and tag names appear in URLs and in references such as `project/run@tag:name`.
NAME = r"\w[\w.,:=+-]{0,127}"
NAME_RULE = "up to 128 letters, digits and _ . , : = + -, the first a letter, digit or _"
Name: TypeAlias = Annotated[str, _matching(NAME, NAME_RULE, _NameRule)]
Label: TypeAlias = Annotated[str, _text(1024)]
MetricName: TypeAlias = Annotated[str, _text(256)]
Digest: TypeAlias = Annotated[str, _matching("[0-9a-f]{64}", "64 lower-case hex digits")]
Id: TypeAlias = Annotated[str, _matching("[0-9A-Za-z_-]{8,64}", "8 to 64 letters, digits, _ and -")]
Handle: TypeAlias = Annotated[str, _matching("[0-9A-Za-z_.-]{1,64}", "1 to 64 letters, digits, _ . and -")]
Text: TypeAlias = Annotated[
    str, Rule(re.compile("[^\x00\ud800-\udfff]{0,65536}").fullmatch, "text of up to 65536 characters")
]

Version: TypeAlias = Annotated[int, between(1, MAX_INT)]
Count: TypeAlias = Annotated[int, between(0, MAX_INT)]
Seconds: TypeAlias = Annotated[
    float,
    Rule(lambda secs: math.isfinite(secs) and secs >= 0, "a finite number of seconds, 0 or more", minimum=0),
]


class _AnyNumber:
    """Describes a float that may be NaN or infinite, which JSON carries as a string."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"], "type": "string"}]}


Number: TypeAlias = Annotated[float, _AnyNumber()]
