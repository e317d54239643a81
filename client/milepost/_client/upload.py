"""One upload: the save pipeline's sink, by way of signed URLs."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from milepost._client.http import excerpt
from milepost._client.routes import RunClient
from milepost._client.transport import Refused
from milepost.errors import Conflict, RecorderError, ServiceUnavailable
from milepost_core.engine.writer import Encoded
from milepost_core.protocol import uploads
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.retry import repeating
from milepost_core.protocol.uploads import (
    Commit,
    NewObject,
    Offer,
    OfferReply,
)

# After this many offers of nothing but new chunks, the next are taken to be new too.
_STREAK = 2
# Confirmations wait for each other this long at most. What an outage catches unconfirmed is sent again.
_CONFIRM_SECS, _CONFIRM_OBJECTS = 2, 256


class Uploader:
    """A call to the service costs about as much as encoding a chunk, so it makes as few as it can."""

    def __init__(self, client: RunClient, upload_id: str, on_part: Callable[[], None] = lambda: None) -> None:
        self._client, self._id, self._on_part = client, upload_id, on_part
        opened = client.open_upload(upload_id)
        self.entry, self._checksum = opened.entry, opened.checksum
        self._lease = contextlib.ExitStack()
        self._lease.enter_context(
            client.renewing(lambda brief: brief.open_upload(upload_id), opened.lease_secs)
        )
        self._streak = 0
        self._unconfirmed: list[str] = []
        # None until some object is known to have arrived.
        self._confirm_at: float | None = None
        self._lock = threading.Lock()

    def offer(self, digests: Sequence[str], bases: Sequence[str]) -> OfferReply:
        # A wrong guess costs only the encoding: asking for a URL pins a chunk too, and tells if it is there.
        if self._streak >= _STREAK and set(digests).isdisjoint(bases):
            return OfferReply(list(digests), {}, list(bases))
        held = self._client.offer(self._id, Offer(list(digests), list(bases)))
        is_all_new = len(held.missing) == len(digests) and len(held.bases) == len(bases)
        self._streak = self._streak + 1 if is_all_new else 0
        return held

    def put(self, objects: Sequence[Encoded]) -> list[str]:
        waiting = {item.digest: (item, self._describe(item)) for item in objects}
        refused: list[str] = []
        while waiting:
            refused += repeating(lambda: self._send_some(waiting), Refused)
        return refused

    def confirm(self) -> None:
        with self._lock:
            ids, self._unconfirmed = self._unconfirmed, []
        if self._confirm(ids):
            raise Conflict("the store has not kept a chunk that it took", "upload_incomplete")

    def commit(self, wanted: Commit) -> Entry:
        try:
            return self._client.commit(self._id, wanted)
        except ServiceUnavailable as error:
            raise ServiceUnavailable(
                f"{error}; the checkpoint may have been committed all the same"
            ) from None

    def close(self, abort: bool) -> None:
        self._lease.close()
        if abort:
            with contextlib.suppress(RecorderError):  # then its lease runs out
                self._client.briefly().abort(self._id)

    def _send_some(self, waiting: dict[str, tuple[Encoded, NewObject]]) -> list[str]:
        """Take at least one object off `waiting`, or raise. Returns the differences that were refused."""
        count, reason = len(waiting), "it signs no URL"
        signed = self._client.sign_puts(self._id, [description for _, description in waiting.values()])
        refused = [digest for digest in signed.refused if waiting.pop(digest, None)]
        if [digest for digest in signed.stored if waiting.pop(digest, None)] or refused:
            self._streak = 0
        sent = {}
        for put in (put for put in signed.puts if put.digest in waiting):
            reply = self._client.signed(
                "PUT", put.url, put.headers, waiting[put.digest][0].data.data, on_part=self._on_part
            )
            if not reply.ok:
                reason = f"it answers {excerpt(reply)}"
                break
            sent[put.id] = put.digest
        for absent in self._note_sent(list(sent)):
            sent.pop(absent, None)
            reason = "the service does not find them there; are both talking to the same bucket?"
        for digest in sent.values():
            waiting.pop(digest, None)
        if len(waiting) == count:
            raise Refused(f"the store does not take the chunks: {reason}")
        return refused

    def _describe(self, item: Encoded) -> NewObject:
        return NewObject(
            item.digest, len(item.data), uploads.checksum(self._checksum, item.data.data), item.base
        )

    def _note_sent(self, ids: list[str]) -> list[str]:
        """Returns those that are absent. The first are checked at once, in case none will ever arrive."""
        if self._confirm_at is None:
            return self._confirm(ids)
        with self._lock:
            self._unconfirmed += ids
            is_due = time.monotonic() >= self._confirm_at or len(self._unconfirmed) >= _CONFIRM_OBJECTS
            if is_due:
                self._confirm_at = time.monotonic() + _CONFIRM_SECS
        if is_due:
            self.confirm()
        return []

    def _confirm(self, ids: list[str]) -> list[str]:
        if not ids:
            return []
        absent = self._client.confirm(self._id, ids).absent
        if not absent:
            self._confirm_at = time.monotonic() + _CONFIRM_SECS
        return absent
