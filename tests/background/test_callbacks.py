import threading
import time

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


def test_a_callback_may_log_while_the_run_is_closing(proxy, open_run):
    run = open_run()
    _, release = proxy.stall(lambda exchange: exchange.is_chunk, times=1)
    RemoteCheckpointRecorder(run).record_async(1).add_done_callback(lambda _: run.log_info("stored"))
    threading.Timer(0.3, release.set).start()
    run.fail("out of memory")

    reader = open_run(mode="read")
    assert [each.text for each in reader.messages()] == ["stored"]
    run.finish()  # as the end of the process would
    assert (reader.info().state, reader.info().reason) == ("failed", "out of memory")


def test_the_heartbeat_goes_on_during_the_last_upload_and_never_outlasts_it(proxy, open_run):
    beating, answered = threading.Event(), threading.Event()

    def rule(exchange, forward):
        if exchange.is_chunk:
            beating.wait(30)
        if not exchange.path.endswith("/heartbeat"):
            return forward()
        beating.set()
        time.sleep(0.7)
        reply = forward()
        answered.set()
        return reply

    run, proxy.rule = open_run(), rule
    RemoteCheckpointRecorder(run).record_async(1)
    run.finish()
    assert answered.wait(5)
    assert run.info().state == "finished"
