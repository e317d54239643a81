"""NumPy's arrays, scalars and dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost._state.backends.live import LiveArray
from milepost._state.nodes import Refusal
from milepost._state.slabs import pieces
from milepost_core.format import dtypes
from milepost_core.format.chunk import Bytes
from milepost_core.format.dtypes import dtype_of, layout_of, name_in_table
from milepost_core.format.tree import Node


class NumpyArray(LiveArray):
    __slots__ = ("_bits", "_swap")

    def __init__(self, value: NDArray[Any]) -> None:
        dtype = value.dtype
        layout = _describe(dtype)
        self.value, self.shape, self.device = value, value.shape, None
        self.dtype = name_in_table(layout)
        self.detail = {"framework": "numpy"}
        if not isinstance(layout, str):
            self.detail["layout"] = layout
        self._swap = 0 if dtype.isnative or dtype.fields is not None else dtypes.swap_width(self.dtype)
        self._bits = np.asarray(value).view(dtypes.bits_dtype(dtype.itemsize))
        strides = None if value.flags.c_contiguous else value.strides
        self.identity = (self._bits.__array_interface__["data"][0], dtype, self.shape, strides)

    @property
    def writable(self) -> bool:
        repeats = any(n > 1 and not step for n, step in zip(self.shape, self._bits.strides, strict=True))
        return not self._bits.size or (not repeats and self._bits.flags.writeable)

    def read(self, offset: int, buffer: memoryview) -> None:
        read_bits(self._bits, offset, buffer)
        if self._swap:
            np.frombuffer(buffer, f"u{self._swap}").byteswap(inplace=True)

    def write(self, offset: int, data: memoryview) -> None:
        if not self._swap:
            write_bits(self._bits, offset, data)
            return
        for _, span in pieces((self._bits.size,), self._bits.itemsize, offset, len(data)):
            swapped = np.frombuffer(data[span], f"u{self._swap}").byteswap()
            write_bits(self._bits, offset + span.start, swapped.view(np.uint8).data)

    def memory(self) -> Bytes | None:
        is_plain = not self._swap and self._bits.flags.c_contiguous
        return self._bits.reshape(-1).view(np.uint8) if is_plain else None


def read_bits(bits: NDArray[Any], offset: int, buffer: memoryview) -> None:
    if bits.flags.c_contiguous:
        start, out = offset // bits.itemsize, np.frombuffer(buffer, bits.dtype)
        out[:] = _part(bits, start, len(out))
        return
    for box, span in pieces(bits.shape, bits.itemsize, offset, len(buffer)):
        part = bits[box.slices()]
        np.frombuffer(buffer[span], bits.dtype).reshape(part.shape)[...] = part


def write_bits(bits: NDArray[Any], offset: int, data: memoryview) -> None:
    if bits.flags.c_contiguous:
        start, values = offset // bits.itemsize, np.frombuffer(data, bits.dtype)
        _part(bits, start, len(values))[:] = values
        return
    for box, span in pieces(bits.shape, bits.itemsize, offset, len(data)):
        part = bits[box.slices()]
        part[...] = np.frombuffer(data[span], bits.dtype).reshape(part.shape)


def _part(bits: NDArray[Any], start: int, count: int) -> NDArray[Any]:
    # A slice past the end would be cut short, and one of a single element would then broadcast.
    if start + count > bits.size:
        raise IndexError(f"elements {start} to {start + count} lie outside a tensor of {bits.size}")
    return bits.reshape(-1)[start : start + count]


def wrap(value: object) -> LiveArray | None:
    if not isinstance(value, np.ndarray):
        return None
    if type(value) not in (np.ndarray, np.memmap):
        raise Refusal(
            f"a {type(value).__name__} is more than its elements",
            "Store its parts as plain arrays, or make the object that holds it a Record",
        )
    return NumpyArray(value)


def available() -> bool:
    return True


def allocate(dtype: str, shape: tuple[int, ...], detail: dict[str, Any], device: Any) -> LiveArray:
    array = NumpyArray(np.empty(shape, dtype_of(detail.get("layout", dtype))))
    if array.shape != shape or array.dtype != dtypes.name_of(dtypes.numpy_dtype(dtype)):
        raise ValueError("the layout does not fit the stored type")
    return array


def present(array: LiveArray, detail: dict[str, Any]) -> Any:
    return array.value


def to_leaf(value: object) -> Node | None:
    if isinstance(value, np.dtype):
        return Node("numpy_dtype", _describe(value))
    if not isinstance(value, np.generic) or type(value) is not value.dtype.type:
        return None
    # Text skips the array form, which would drop its trailing NULs.
    if isinstance(value, np.str_):
        return Node("numpy_str", value.encode(errors="surrogatepass"))
    if isinstance(value, np.bytes_):
        return Node("numpy_bytes", bytes.__bytes__(value))
    detail = {"dtype": _describe(value.dtype), "data": np.asarray(value).tobytes(), "name": str(value)}
    return Node("numpy_scalar", detail)


def from_leaf(node: Node, native: bool) -> Any:
    match node.kind, node.detail:
        case "numpy_dtype", layout:
            return dtype_of(layout)
        case "numpy_str", bytes(data):
            return np.str_(data.decode(errors="surrogatepass"))
        case "numpy_bytes", bytes(data):
            return np.bytes_(data)
        case "numpy_scalar", {"dtype": layout, "data": bytes(data)}:
            return np.frombuffer(bytearray(data), dtype_of(layout)).reshape(())[()]
    raise ValueError(node.kind)


def _describe(dtype: np.dtype[Any]) -> Any:
    try:
        return layout_of(dtype)
    except ValueError as error:
        advice = "Convert it with astype() or tolist(), or make the object that holds it a Record"
        raise Refusal(str(error), advice) from None
