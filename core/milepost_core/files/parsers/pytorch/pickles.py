"""A pickle as inert data: it records what the pickle would call, and calls nothing."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost_core.files.parsers.limits import MAX_VALUES, Allowance
from milepost_core.files.source import Malformed

_MAX_OPCODES = 10_000_000
_MAX_NAME = 1000
_DAMAGED = "its pickle is damaged"

# Protocols up to 2 spell these as Python 2 did.
_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_BUILTINS = {"long": "int", "unicode": "str", "xrange": "range"}


@dataclass(frozen=True, slots=True)
class Global:
    name: str  # "module:qualname"


@dataclass(eq=False, slots=True)
class Call:
    """A call, and what was then done to its result. A list, dict or set is a call of its type.

    Calls can form cycles and nest to any depth, so they must never be hashed, compared or printed.
    """

    name: str
    args: tuple[Any, ...] = ()
    appended: list[Any] | None = None
    # Keys and values by turns.
    assigned: list[Any] | None = None
    state: Any = None


PERSISTENT = "persistent id"


class _Field(NamedTuple):
    layout: struct.Struct
    meaning: str


def _fields(meaning: str, layouts: dict[bytes, str]) -> dict[int, _Field]:
    return {code[0]: _Field(struct.Struct(layout), meaning) for code, layout in layouts.items()}


# The opcodes that a fixed-size number follows, and what that number is.
_FIELDS = {
    **_fields("number", {b"K": "B", b"M": "<H", b"J": "<i", b"G": ">d"}),
    **_fields("put", {b"q": "B", b"r": "<I"}),
    **_fields("get", {b"h": "B", b"j": "<I"}),
    **_fields("text", {b"\x8c": "B", b"X": "<I", b"\x8d": "<Q", b"U": "B", b"T": "<I"}),
    **_fields("bytes", {b"C": "B", b"B": "<I", b"\x8e": "<Q"}),
    **_fields("bytearray", {b"\x96": "<Q"}),
    **_fields("integer", {b"\x8a": "B", b"\x8b": "<I"}),
    **_fields("ignored", {b"\x80": "B", b"\x95": "<Q"}),
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_EMPTY = {"]": "builtins:list", "}": "builtins:dict", "\x8f": "builtins:set"}


def read_pickle(data: bytes) -> Any:
    """Gives None, numbers, strings, bytes and tuples as they are, and all else as a Global or a Call."""
    try:
        return _Machine(data).run()
    except (LookupError, ValueError, struct.error):
        raise Malformed(_DAMAGED) from None


class _Machine:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._objects = Allowance.of_values()

    def run(self) -> Any:
        data, stack, memo = self._data, self._stack, self._memo
        for _ in range(_MAX_OPCODES):
            code = data[self._at]
            self._at += 1
            if field := _FIELDS.get(code):
                layout, meaning = field
                (number,) = layout.unpack_from(data, self._at)
                self._at += layout.size
                if meaning == "put":
                    self._remember(number)
                elif meaning == "get":
                    stack.append(memo[number])
                elif meaning == "number":
                    stack.append(number)
                elif meaning != "ignored":
                    stack.append(self._sized(meaning, number))
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code == ord("."):
                return stack.pop()
            else:
                self._step(chr(code))
        raise Malformed("it holds too many values")

    def _remember(self, index: int) -> None:
        if index > MAX_VALUES:
            raise Malformed("it holds too many values")
        self._memo[index] = self._stack[-1]

    def _sized(self, meaning: str, length: int) -> Any:
        start, self._at = self._at, self._at + length
        if self._at > len(self._data):
            raise Malformed(_DAMAGED)
        self._objects.spend()
        data = self._data[start : self._at]
        if meaning == "text":
            return data.decode(errors="surrogatepass")
        if meaning == "integer":
            return int.from_bytes(data, "little", signed=True)
        return data if meaning == "bytes" else Call("builtins:bytearray", (data,))

    def _step(self, code: str) -> None:
        stack = self._stack
        match code:
            case "(":
                self._marks.append(len(stack))
            case "a":
                self._append([stack.pop()])
            case "e" | "\x90":
                self._append(self._marked())
            case "s":
                self._assign(self._top(2))
            case "u":
                self._assign(self._marked())
            case "b":
                state = stack.pop()
                self._target().state = state
            case "\x94":
                self._remember(len(self._memo))
            case "0" if not self._marks or self._marks[-1] < len(stack):
                stack.pop()
            case "0" | "1":
                self._marked()
            case "2":
                stack.append(stack[-1])
            case _:
                self._objects.spend()
                stack.append(self._make(code))

    def _make(self, code: str) -> Any:
        match code:
            case "t":
                return tuple(self._marked())
            case "\x85" | "\x86" | "\x87":
                return tuple(self._top(ord(code) - 0x84))
            case "R" | "\x81":
                return _call(*self._top(2))
            case "\x92":
                function, args, keywords = self._top(3)
                return _call(function, (args, keywords))
            case "Q":
                return Call(PERSISTENT, (self._stack.pop(),))
            case "]" | "}" | "\x8f":
                return Call(_EMPTY[code])
            case "\x91":
                return Call("builtins:frozenset", appended=self._marked())
            case "c":
                return _global(self._line(), self._line())
            case "\x93":
                return _global(*self._top(2))
            case "I" | "L":
                line = self._line()
                return line == "01" if line in ("00", "01") else int(line.removesuffix("L"))
        raise Malformed(f"its pickle has the unsupported opcode {ord(code):#04x}")

    def _line(self) -> str:
        start, end = self._at, self._data.index(b"\n", self._at, self._at + _MAX_NAME)
        self._at = end + 1
        return self._data[start:end].decode()

    def _top(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self._stack):
            raise Malformed(_DAMAGED)
        start = len(self._stack) - count
        taken = self._stack[start:]
        del self._stack[start:]
        return taken

    def _marked(self) -> list[Any]:
        return self._top(len(self._stack) - self._marks.pop())

    def _target(self) -> Call:
        if not isinstance(target := self._stack[-1], Call):
            raise Malformed(_DAMAGED)
        return target

    def _append(self, values: list[Any]) -> None:
        target = self._target()
        target.appended = target.appended or []
        target.appended += values

    def _assign(self, pairs: list[Any]) -> None:
        if len(pairs) % 2:
            raise Malformed(_DAMAGED)
        target = self._target()
        target.assigned = target.assigned or []
        target.assigned += pairs


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > _MAX_NAME:
        raise Malformed(_DAMAGED)
    if module == "__builtin__":
        name = _BUILTINS.get(name, name)
    return Global(f"{_MODULES.get(module, module)}:{name}")


def _call(function: Any, args: Any) -> Call:
    if type(args) is not tuple:
        raise Malformed(_DAMAGED)
    match function, args:
        case Global("copyreg:_reconstructor"), (Global(name), Global("builtins:object"), None):
            return Call(name)
    return Call(function.name, args) if isinstance(function, Global) else Call("call", (function, args))
