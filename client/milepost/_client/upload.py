"""One upload: the save pipeline's sink, by way of signed URLs."""

import contextlib
import threading
import time
from collections.abc import Sequence

from milepost._client.http import excerpt
from milepost._client.renewal import renewing
from milepost._client.routes import Link
from milepost.errors import Conflict, RecorderError, ServiceUnavailable
from milepost_core.engine.writer import Encoded
from milepost_core.protocol import uploads
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.uploads import (
    Commit,
    Confirmation,
    Confirmed,
    Holdings,
    NewObject,
    NewObjects,
    Offer,
    SignedPuts,
    Upload,
)

# A URL may have expired, or a byte been damaged on the way. More refusals in a row mean something else.
_REFUSALS = 4
# After this many offers of nothing but new chunks, the next are taken to be new too.
_STREAK = 2
# Confirmations wait for each other this long at most. What an outage catches unconfirmed is sent again.
_CONFIRM_SECS, _CONFIRM_OBJECTS = 2, 256


class Uploader:
    """A call to the service costs about as much as encoding a chunk, so it makes as few as it can."""

    def __init__(self, link: Link, upload_id: str) -> None:
        self._link, self._route = link, f"/uploads/{upload_id}"
        self.opened = link.call(Upload, "PUT", self._route)
        self._streak = 0
        self._unconfirmed: list[str] = []
        # None until some object is known to have arrived.
        self._confirm_at: float | None = None
        self._lock = threading.Lock()

    def renewing(self) -> contextlib.AbstractContextManager[None]:
        return renewing(self._link.api, self._link.path + self._route, self.opened.lease_secs)

    def offer(self, digests: Sequence[str], bases: Sequence[str]) -> Holdings:
        # A wrong guess costs only the encoding: asking for a URL pins a chunk too, and tells if it is there.
        if self._streak >= _STREAK and set(digests).isdisjoint(bases):
            return Holdings(list(digests), {}, list(bases))
        held = self._link.call(Holdings, "POST", f"{self._route}/offers", Offer(list(digests), list(bases)))
        is_all_new = len(held.missing) == len(digests) and len(held.bases) == len(bases)
        self._streak = self._streak + 1 if is_all_new else 0
        return held

    def put(self, objects: Sequence[Encoded]) -> list[str]:
        waiting = {item.digest: (item, self._describe(item)) for item in objects}
        refused: list[str] = []
        refusals, reason = 0, "it signs no URL"
        while waiting:
            wanted = NewObjects([description for _, description in waiting.values()])
            signed = self._link.call(SignedPuts, "POST", f"{self._route}/urls", wanted)
            refused += [digest for digest in signed.refused if waiting.pop(digest, None)]
            if [digest for digest in signed.stored if waiting.pop(digest, None)] or refused:
                self._streak = 0
            sent = {}
            for put in (put for put in signed.puts if put.digest in waiting):
                reply = self._link.api.signed("PUT", put.url, put.headers, waiting[put.digest][0].data.data)
                if not reply.ok:
                    reason = f"it answers {excerpt(reply)}"
                    break
                sent[put.id] = put.digest
            for absent in self._note_sent(list(sent)):
                sent.pop(absent, None)
                reason = "the service does not find them there; are both talking to the same bucket?"
            for digest in sent.values():
                waiting.pop(digest, None)
            refusals = 0 if sent else refusals + 1
            if waiting and refusals == _REFUSALS:
                raise ServiceUnavailable(f"the store does not take the chunks: {reason}")
        return refused

    def settle(self) -> None:
        """Confirm all that has been sent."""
        with self._lock:
            ids, self._unconfirmed = self._unconfirmed, []
        if self._confirm(ids):
            raise Conflict("the store has not kept a chunk that it took", "upload_incomplete")

    def commit(self, wanted: Commit) -> Entry:
        self.settle()
        try:
            return self._link.call(Entry, "POST", f"{self._route}/commit", wanted)
        except ServiceUnavailable as error:
            raise ServiceUnavailable(
                f"{error}; the checkpoint may have been committed all the same"
            ) from None

    def abort(self) -> None:
        with contextlib.suppress(RecorderError):  # then its lease runs out
            self._link.api.briefly().delete(self._link.path + self._route)

    def _describe(self, item: Encoded) -> NewObject:
        return NewObject(
            item.digest, len(item.data), uploads.checksum(self.opened.checksum, item.data.data), item.base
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
            self.settle()
        return []

    def _confirm(self, ids: list[str]) -> list[str]:
        if not ids:
            return []
        absent = self._link.call(Confirmed, "POST", f"{self._route}/confirmations", Confirmation(ids)).absent
        if not absent:
            self._confirm_at = time.monotonic() + _CONFIRM_SECS
        return absent
