"""A pickle as inert data: it records what the pickle would call, and calls nothing."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost_core.files.parsers.limits import MAX_HEADER_BYTES, MAX_VALUES, Allowance
from milepost_core.files.source import Malformed, Source

_MAX_OPCODES = 10_000_000
_MAX_NAME = 1000
_FIRST_READ_BYTES = 1 << 20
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
    **_fields("text", {b"\x8c": "B", b"X": "<I", b"\x8d": "<Q"}),
    **_fields("either", {b"U": "B", b"T": "<I"}),
    **_fields("bytes", {b"C": "B", b"B": "<I", b"\x8e": "<Q"}),
    **_fields("bytearray", {b"\x96": "<Q"}),
    **_fields("integer", {b"\x8a": "B", b"\x8b": "<I"}),
    **_fields("ignored", {b"\x80": "B", b"\x95": "<Q"}),
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_EMPTY = {"]": "builtins:list", "}": "builtins:dict", "\x8f": "builtins:set"}


class Pickle(NamedTuple):
    # None, numbers, strings, bytes and tuples are as they were, and all else is a Global or a Call.
    value: Any
    size: int
    # Each call that stands for a persistent id.
    persistent: list[Call]


def read_pickle(region: Source) -> Pickle:
    """The pickle that begins a region. Its size is not known ahead, and many gigabytes may follow it."""
    for length in (_FIRST_READ_BYTES, MAX_HEADER_BYTES):
        machine = _Machine(region.head(length))
        try:
            return Pickle(machine.run(), machine.at, machine.persistent)
        except (LookupError, ValueError, struct.error):
            if length >= region.size or machine.at + _MAX_NAME < length:
                raise Malformed(_DAMAGED) from None
    raise Malformed(f"its pickle is larger than {MAX_HEADER_BYTES >> 20} MiB")


def members_of(value: Any, work: Allowance) -> list[Any]:
    """Those of a list, tuple or set."""
    match value:
        case tuple():
            members = list(value)
        case Call(_, (Call(_, _, list(members)),)) | Call(_, _, list(members)):
            pass
        case _:
            return []
    work.spend(len(members))
    return members


def entries_of(value: Any, work: Allowance) -> dict[str, Any]:
    """Those of a dict's entries whose keys are text."""
    assigned = (value.assigned or []) if isinstance(value, Call) else []
    work.spend(len(assigned) // 2)
    return {key: each for key, each in zip(assigned[::2], assigned[1::2], strict=True) if type(key) is str}


def attributes_of(value: Any, work: Allowance) -> dict[str, Any]:
    return entries_of(value.state if isinstance(value, Call) else None, work)


class _Machine:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.at = 0
        self.persistent: list[Call] = []
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._objects = Allowance.of_values()

    def run(self) -> Any:
        data, stack, memo = self._data, self._stack, self._memo
        for _ in range(_MAX_OPCODES):
            code = data[self.at]
            self.at += 1
            if field := _FIELDS.get(code):
                layout, meaning = field
                (number,) = layout.unpack_from(data, self.at)
                self.at += layout.size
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
        start, self.at = self.at, self.at + length
        if self.at > len(self._data):
            raise IndexError(length)
        self._objects.spend()
        data = self._data[start : self.at]
        if meaning == "text":
            return data.decode(errors="surrogatepass")
        if meaning == "either":  # Python 2 had one type for text and bytes
            try:
                return data.decode()
            except UnicodeDecodeError:
                return data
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
                function, args = self._top(2)
                return _call(function, args, self._objects)
            case "\x92":
                function, args, keywords = self._top(3)
                return _call(function, (args, keywords), self._objects)
            case "Q":
                return self._persistent(self._stack.pop())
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

    def _persistent(self, identifier: Any) -> Global | Call:
        match identifier:
            case ("module", Global() as cls, *_):  # before PyTorch 1.6, a module's class came with its source
                return cls
        self.persistent.append(Call(PERSISTENT, (identifier,)))
        return self.persistent[-1]

    def _line(self) -> str:
        start, end = self.at, self._data.index(b"\n", self.at, self.at + _MAX_NAME)
        self.at = end + 1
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


def _call(function: Any, args: Any, work: Allowance) -> Call:
    if type(args) is not tuple:
        raise Malformed(_DAMAGED)
    match function, args:
        case Global("copyreg:_reconstructor"), (Global(name), Global("builtins:object"), None):
            return Call(name)
        case Global("collections:OrderedDict" as name), (Call("builtins:list") as items,):  # from Python 2
            pairs = [members_of(pair, work) for pair in members_of(items, work)]
            if all(len(pair) == 2 for pair in pairs):
                return Call(name, assigned=[each for pair in pairs for each in pair])
    return Call(function.name, args) if isinstance(function, Global) else Call("call", (function, args))
