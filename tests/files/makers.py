"""Files of every known format, and a way to open one as a load would."""

import contextlib
import io
import json
import pathlib
import struct
import tempfile
import zipfile

import cbor2
import gguf
import msgpack
import numpy as np
import torch

from milepost._state.restore.plan import Restore
from milepost_core.files.parsers import inspect, safetensors_header
from milepost_core.files.source import Source
from milepost_core.format import dtypes, tree

BURN_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "uint8": "U8",
    "bool": "Bool",
}


def source_of(data):
    def read(offset, out):
        out[:] = memoryview(data)[offset : offset + len(out)]

    return Source(len(data), read)


def bytes_of(found):
    """Read in uneven ranges, last first."""
    width = dtypes.itemsize(found.dtype)
    step = max(3, found.nbytes // width // 5) * width
    out = memoryview(bytearray(found.nbytes))
    for start in reversed(range(0, found.nbytes, step)):
        found.read(start, out[start : start + step])
    return out


class Opened:
    """An inspected file, held to what every parser promises."""

    def __init__(self, data, name=""):
        with contextlib.ExitStack() as scratch:
            contents = inspect(source_of(data), name, scratch)
            self.data = [bytes_of(found) for found in contents.tensors]
        self.format, self.note, self.tensors = contents.format, contents.note, contents.tensors
        assert "unexpectedly" not in (self.note or "")
        assert self.format or (self.note and not self.tensors and contents.tree is None)
        self.tree = tree.parse(msgpack.unpackb(msgpack.packb(contents.tree)), len(self.tensors), depth=2)
        for found, made in zip(self.tensors, self.data, strict=True):
            assert found.offset is None or made == data[found.offset : found.offset + found.nbytes]
        self.indexes = tree.tensor_indexes(self.tree)

    def __getitem__(self, name):
        return self.tensors[self.indexes[name]]

    def load(self, **options):
        restore = Restore(self.tree, self.tensors, **options)
        for index, write in restore.sinks.items():
            write(0, self.data[index])
        return restore.finish()


def torch_file(value, **options):
    torch.save(value, out := io.BytesIO(), **options)
    return out.getvalue()


def npy_file(array, **options):
    np.lib.format.write_array(out := io.BytesIO(), array, **options)
    return out.getvalue()


def npy_with_header(header, data=b""):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header.encode() + data


def npz_file(arrays, compressed=False):
    (np.savez_compressed if compressed else np.savez)(out := io.BytesIO(), **arrays)
    return out.getvalue()


def zip_file(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return out.getvalue()


def zip_members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def safetensors_with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def gguf_file(arrays, kinds=None, alignment=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := pathlib.Path(folder, "model.gguf"), "llama", **options)
        writer.add_token_list(["a", "é", ""])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_rope_freq_base(0.5)
        if alignment:
            writer.add_custom_alignment(alignment)
        for name, array in arrays.items():
            writer.add_tensor(name, array, raw_dtype=(kinds or {}).get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def download(saved, names=None):
    header, indexes = safetensors_header(saved.tree, saved.tensors, names)
    return header + b"".join(saved.data[index] for index in indexes)


def burn_tensor(array, older=False, as_json=False):
    shape = list(array.shape)
    if older:
        is_half = array.dtype.name in ("float16", "bfloat16")
        return {"value": (array.view("u2") if is_half else array).ravel().tolist(), "shape": shape}
    data = list(array.tobytes()) if as_json else array.tobytes()
    return {"bytes": data, "shape": shape, "dtype": BURN_DTYPES[array.dtype.name]}


def burn_parameter(array, **layout):
    return {"id": "0123456789abc", "param": burn_tensor(array, **layout)}


def burn_record(item, float_type="f32"):
    metadata = {
        "float": float_type,
        "int": "i32",
        "format": "a recorder",
        "version": "0.17.0",
        "settings": "",
    }
    return {"metadata": metadata, "item": item, "_b": []}


def burn_mpk(item, float_type="f32"):
    return msgpack.packb(burn_record(item, float_type), use_single_float=float_type == "f32")


def burn_json(item, float_type="f32", indent=None):
    return json.dumps(burn_record(item, float_type), indent=indent).encode()


def burn_bpk(arrays, alignment=256, **options):
    entries, data = {}, b""
    for name, array in arrays.items():
        data += bytes(-len(data) % alignment)
        entries[name] = {
            "dtype": BURN_DTYPES.get(array.dtype.name, {"QFloat": {"value": "Q8S"}}),
            "shape": list(array.shape),
            "data_offsets": [len(data), len(data) + array.nbytes],
            "param_id": 2**64 - 1,
        }
        data += array.tobytes()
    header = cbor2.dumps({"tensors": entries, "metadata": {"producer": "burn"}}, **options)
    start = b"NRUB" + struct.pack("<HI", 1, len(header)) + header
    return start + bytes(-len(start) % alignment) + data
