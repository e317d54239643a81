"""Chunk formats beside each other, and readers that lack one."""

import json

import numpy as np
import pytest

from milepost import DeserializeError, RemoteCheckpointRecorder
from milepost_core.engine import codec, native
from milepost_core.engine.codec import Codec
from milepost_core.format.chunk import Header, digest_of
from tests.rig.process import Missing
from tests.storage.collector import nudged, weights

BIG = weights(0, 600_000)


@pytest.fixture
def write_in(monkeypatch):
    if not native.instruction_sets():
        raise Missing("the codec's C library was not built")
    return lambda version: monkeypatch.setattr(
        codec, "WRITES_FORMAT_2", native.INSTRUCTION_SETS[: 3 * (version - 1)]
    )


def stored(service, values):
    (key,) = (key for key in service.store().sizes() if digest_of(values.view(np.uint8)) in key)
    return key, np.frombuffer(service.store().read(key), np.uint8)


@pytest.mark.parametrize(("of_base", "of_difference"), [(1, 2), (2, 1), (2, 2)])
def test_a_difference_and_its_base_may_have_any_formats(
    service, open_run, write_in, empty_cache, monkeypatch, of_base, of_difference
):
    recorder, base = (
        RemoteCheckpointRecorder(open_run()),
        weights(100 + 10 * of_base + of_difference, 600_000),
    )
    for version, values in [(of_base, base), (of_difference, nudged(base, 1))]:
        write_in(version)
        recorder.record({"w": values})
        header = Header.parse(stored(service, values)[1])
        assert (header.version, header.base is None) == (version, values is base)
    for implementation in ("numpy", *native.instruction_sets()):
        monkeypatch.setenv("MILEPOST_CODEC", implementation)
        empty_cache()
        assert np.array_equal(RemoteCheckpointRecorder(open_run(mode="read")).load()["w"], values)


def test_a_client_that_names_no_formats_gets_format_1_even_after_a_recovery(
    new_service, open_run, project, write_in
):
    service, values = new_service(), nudged(BIG, 1)
    write_in(2)
    with open_run() as run:
        recorder = RemoteCheckpointRecorder(run)
        recorder.record({"w": BIG})
        recorder.record({"w": values})
    service.stop()
    for file in (service.folder / "data").glob("milepost.db*"):
        file.unlink()
    assert service.cli("admin", "recover").returncode == 0
    service.start()
    digest = digest_of(values.view(np.uint8))

    def url(**said):
        found = service.request(
            "POST", f"/v1/projects/{project}/chunks/urls", json={"digests": [digest], **said}
        )
        return "/" + found.json()["urls"][digest]

    assert service.request("GET", url(formats=[1, 2, 3]), token=None).data[4] == 2
    data = np.frombuffer(service.request("GET", url(), token=None).data, np.uint8)
    assert Header.parse(data).version == 1
    assert Codec().decode(data, np.empty(values.nbytes, np.uint8)).tobytes() == values.tobytes()
    other = url().replace(digest, digest_of(BIG.view(np.uint8)))
    assert service.request("GET", other, token=None).status == 403


def test_a_format_that_is_too_new_is_a_clear_error_and_no_damage(new_service, open_run, empty_cache):
    service, recorder = new_service(), RemoteCheckpointRecorder(open_run())
    recorder.record({"w": BIG})
    key, data = stored(service, BIG)
    service.store().write(key, data[:4].tobytes() + b"\3" + data[5:].tobytes())
    empty_cache()
    with pytest.raises(DeserializeError, match="format 3; upgrade Milepost"):
        recorder.load()
    assert not recorder.latest().damaged
    report = json.loads(service.cli("admin", "scrub", "--json").stdout)
    assert (report["too_new"], report["damaged"], report["checkpoints_hit"]) == ([key], [], [])
    # No new checkpoint relies on an object that this release cannot check.
    assert recorder.record({"w": BIG}).stored_bytes > BIG.nbytes / 2
    empty_cache()
    assert np.array_equal(recorder.load()["w"], BIG)
