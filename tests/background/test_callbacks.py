import numpy as np

from milepost import InvalidRequest, RemoteCheckpointRecorder


def test_a_callback_cannot_overwrite_the_memory_of_a_save_that_waits(proxy, open_run, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE_BYTES", "100kB")  # room to spool the first save, not the second
    recorder, refusals = RemoteCheckpointRecorder(open_run()), []

    def save_again(_):
        try:
            recorder.record_async(np.full(100_000, 3))
        except InvalidRequest as error:
            refusals.append(error)

    _, release = proxy.stall(lambda exchange: exchange.is_chunk, times=1)
    recorder.record_async(np.full(10, 1)).add_done_callback(save_again)
    recorder.record_async(np.full(100_000, 2))
    release.set()
    recorder.wait()
    assert (set(recorder.load(version=2)), len(refusals)) == ({2}, 1)
