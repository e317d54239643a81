"""Sends the queued messages of webhooks, and tries again with back-off."""

import logging
import random
import threading
import time

from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server.db import webhooks
from milepost_server.service import Service
from milepost_server.usecases import calling

_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS, _GIVE_UP_SECS = 2, 3600, 3 * 86400
_MAX_SENDERS = 64
# The webhooks that a thread of this process is sending for. Each has its own, so a slow one delays no other.
_busy: set[int] = set()
_log = logging.getLogger(__name__)


def dispatch(service: Service) -> None:
    service.pairing.require()
    for webhook_id in set(webhooks.with_work(service.database)) - _busy:
        if len(_busy) < _MAX_SENDERS:
            _busy.add(webhook_id)
            threading.Thread(target=_drain, args=(service, webhook_id), name="webhook", daemon=True).start()


def _drain(service: Service, webhook_id: int) -> None:
    try:
        while claimed := webhooks.claim(service.database, webhook_id):
            hook, delivery = claimed
            error, now = calling.send(hook, delivery, service.settings.webhook_hosts), time.time()
            pause = min(_FIRST_PAUSE_SECS * 2 ** min(delivery.tries - 1, 20), _LONGEST_PAUSE_SECS)
            is_over = now > delivery.created_at + _GIVE_UP_SECS and delivery.tries > 10
            next_try_at = None if is_over else now + pause * random.uniform(1, 1.2)
            webhooks.settle(service.database, delivery.id, error, next_try_at)
            if error:
                _log.warning("webhook %s did not take %s: %s", hook.uid, delivery.uid, error)
    except ServiceUnavailable as failure:
        _log.warning("webhooks must wait: %s", failure)
    finally:
        _busy.discard(webhook_id)
