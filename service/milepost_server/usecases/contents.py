"""What a checkpoint holds, and how two differ."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from milepost_core.engine import diff, loader, reader
from milepost_core.engine.buffers import Scratch
from milepost_core.engine.tensors import Write
from milepost_core.format.boxes import Box
from milepost_core.format.manifest import StoredTensor
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Selector
from milepost_server import memory
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import leases
from milepost_server.service import Service
from milepost_server.usecases.chunks import StoredChunks

# Two batches of tensors, and the buffers of the threads that read them.
_MEASURING_BYTES, _READING_BYTES = 224 << 20, 64 << 20
_FATES = ("added", "removed", "reshaped", "changed", "unchanged")


def describe(service: Service, run: RunKey, version: int) -> dict[str, Any]:
    with _opened(service, run, version, is_outline_enough=True) as (manifest, _):
        return {
            "tensors": [_tensor(name, tensor) for name, tensor in manifest.named_tensors().items()],
            "files": manifest.files.describe() if manifest.files else [],
        }


def compare(service: Service, run: RunKey, before: int, after: int, distances: bool) -> dict[str, Any]:
    memory.claim(_MEASURING_BYTES if distances else 0)
    with _opened(service, run, before) as old, _opened(service, run, after) as new:
        found = diff.compare(old, new, distances)
    olds, news = old[0].named_tensors(), new[0].named_tensors()
    tensors = [
        {
            **_tensor(name, news.get(name) or olds[name]),
            "fate": fate,
            "shape_before": olds[name].shape if fate == "reshaped" and name in olds else None,
            "dtype_before": found.dtypes[name][0] if name in found.dtypes else None,
            **wire.plain(found.distances.get(name, {})),
        }
        for fate in _FATES
        for name in getattr(found, fate)
    ]
    return {"tensors": tensors, "files": found.files, "values": found.values}


def _tensor(name: str, tensor: StoredTensor) -> dict[str, Any]:
    return {
        "name": name,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "bytes": tensor.nbytes,
        "has_nan": tensor.has_nan,
    }


@contextlib.contextmanager
def _opened(
    service: Service, run: RunKey, version: int, is_outline_enough: bool = False
) -> Iterator[diff.Side]:
    """Under a lease, so that a checkpoint deleted meanwhile does not look damaged."""
    source = StoredChunks(service, run.project)
    held = leases.Held(service.database, run, Selector(version=version), service.settings.lease_secs)

    def read(sinks: Mapping[tuple[int, Box], Write]) -> None:
        held.renew_if_due()
        loader.read(
            manifest, loader.into_boxes(manifest, sinks), source, reader.ChunkCache(), Scratch(_READING_BYTES)
        )

    with contextlib.closing(held):
        view = source.manifests().view(held.lease.manifest)
        # Only its shards tell whether a split tensor holds NaN.
        manifest = view.outline if is_outline_enough and not held.lease.entry.has_nan else view.locate()
        yield manifest, read
