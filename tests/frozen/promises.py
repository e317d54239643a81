"""The promises made to programs, as lines of text, and the check that later code only adds to them.

`surface/` has a folder for each release. `RECORD_SURFACE=VERSION make test` writes a new one, and never
changes a file that exists.
"""

import dataclasses
import inspect
import json
import os
import re
from pathlib import Path

_SPECIAL = ("__init__", "__enter__", "__exit__", "__bool__")


def check(name, lines):
    lines, surface = list(lines), Path(__file__).with_name("surface")
    if (release := os.environ.get("RECORD_SURFACE")) and not (path := surface / release / name).exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines))
    released = sorted(surface.glob(f"*/{name}"))
    assert released, "no release has this surface"
    assert [line for path in released for line in broken(path.read_text().splitlines(), lines)] == []


def broken(released, current):
    """The released lines that the current ones no longer honour."""
    parsed = list(map(_parse, current))
    return [line for line in released if not any(_honours(now, _parse(line)) for now in parsed)]


def _parse(line):
    """A line as a name, what must stay in order, and what may only be added to."""
    if match := re.fullmatch(r"([^{(]+?(?:\S*\{\w+\}\S*)?) (\{\".*\})", line):
        return match[1], [], json.loads(match[2])
    if match := re.fullmatch(r"([\w.]+)\((.*)\)", line):
        parts = re.findall(r"(?:\([^)]*\)|[^,(])+", re.sub(r"\*\*\{(.*)\}", _spread, match[2]))
        parts = [part.strip() for part in parts]
        named = [
            {"name": part, "required": not re.search(r"=|\*\*", part)} for part in parts if part[0] == "*"
        ]
        return match[1], [part for part in parts if part[0] != "*"], {"parameters": named}
    if line.startswith("milepost "):
        words = line.replace("|", " ").split()
        flags = [{"name": word} for word in words if word[0] == "-"]
        return " ".join(word for word in words if word[0] != "-"), [], {"parameters": flags}
    return line, [], {}


def _spread(match):
    return ", ".join(f"*{name}=" for name in match[1].split(", "))


def _honours(now, then):
    added = now[1][len(then[1]) :]
    in_order = now[1][: len(then[1])] == then[1] and all("=" in part for part in added)
    return now[0] == then[0] and in_order and _holds(now[2], then[2])


def _holds(now, then, key=None):
    if isinstance(then, dict):
        is_stricter = isinstance(now, dict) and bool(now.get("required")) > bool(then.get("required"))
        return (
            isinstance(now, dict)
            and not is_stricter
            and all(k in now and _holds(now[k], then[k], k) for k in then)
        )
    if isinstance(then, list) and key != "required":
        added = [each for each in now if not any(_holds(each, old) for old in then)]
        kept = all(any(_holds(each, old) for each in now) for old in then)
        return kept and not any(isinstance(each, dict) and each.get("required") for each in added)
    return now == then


def check_module(module):
    check(
        f"{module.__name__}.txt",
        (line for name in module.__all__ for line in describe(getattr(module, name), name)),
    )


def describe(value, name):
    if not inspect.isclass(value):
        yield f"{name}{_parameters(value)}"
        return
    bases = [base.__name__ for base in value.__mro__[1:] if issubclass(base, Exception)]
    yield f"class {name}" + (f": {value.code}, {' '.join(bases)}" if bases else "")
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    yield from (f"{name}.{field}" for field in fields)
    own = {key for cls in value.__mro__ if cls.__module__.startswith("milepost") for key in vars(cls)}
    for key in sorted(own - set(fields)) if not bases else ():
        if key in _SPECIAL or not key.startswith("_"):
            member = getattr(value, key)
            yield f"{name}.{key}{_parameters(member) if inspect.isroutine(member) else ''}"


def _parameters(function):
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        typed = getattr(parameter.annotation, "__args__", [None])[0]
        if parameter.kind is parameter.VAR_KEYWORD and hasattr(typed, "__total__"):
            shown.append(f"**{{{', '.join(typed.__annotations__)}}}")
        else:
            keyword = "*" * (parameter.kind is parameter.KEYWORD_ONLY)
            shown.append(keyword + str(parameter.replace(annotation=parameter.empty)))
    return f"({', '.join(shown)})"
