"""Counts the values in JSON or MessagePack before parsing, which can take 70 times a text's size."""

import msgpack


def json_exceeds(data: bytes, values: int, keys: int) -> bool:
    """Whether JSON in UTF-8 holds more of either. An empty array or object counts twice."""

    def exceeds(text: bytes) -> bool:
        return sum(map(text.count, (b",", b"[", b"{"))) > values or text.count(b":") > keys

    if len(data) <= min(values, keys) or not exceeds(data):
        return False
    # Those marks may all be within strings.
    bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    return bare.count(b'"') > 2 * (values + keys) or exceeds(b"".join(bare.split(b'"')[::2]))


def _layouts() -> list[tuple[int, int, int, int]]:
    """By first byte: its size, the values within, the width of a length, and the values per unit of that."""
    table = [(1, 0, 0, 0)] * 256
    for count in range(16):
        table[0x80 + count], table[0x90 + count] = (1, 2 * count, 0, 0), (1, count, 0, 0)
    for size in range(32):
        table[0xA0 + size] = (1 + size, 0, 0, 0)
    for first, size in enumerate((4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17), 0xCA):
        table[first] = (1 + size, 0, 0, 0)
    for index, width in enumerate((1, 2, 4)):
        table[0xC4 + index] = table[0xD9 + index] = (1 + width, 0, width, 0)
        table[0xC7 + index] = (2 + width, 0, width, 0)
    table[0xDC:0xE0] = [(1 + width, 0, width, each) for each in (1, 2) for width in (2, 4)]
    return table


_LAYOUTS = _layouts()


def msgpack_exceeds(data: bytes, values: int) -> bool:
    """Whether it holds more, keys included. It may raise ValueError for data that is malformed."""
    if len(data) <= values:  # too short to, unless it claims more than it holds
        unpacker = msgpack.Unpacker(max_buffer_size=len(data))
        unpacker.feed(data)
        try:
            unpacker.skip()
        except msgpack.OutOfData:
            raise ValueError("it is cut short") from None
        return False
    at, count, end = 0, 1, len(data)
    while at < end and count <= values:
        size, within, width, each = _LAYOUTS[data[at]]
        if width:
            length = int.from_bytes(data[at + 1 : at + 1 + width])
            size, within = (size, each * length) if each else (size + length, 0)
        at, count = at + size, count + within
    return count > values
