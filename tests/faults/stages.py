"""The moments at which a fault can strike, and how each is told from outside."""

import re

_SAVES, _LOADS = ("save", "save_in_background"), ("load", "resume")

# Each stage, and the client's actions that come to it.
ACTIONS = {
    **dict.fromkeys(("open", "offer", "sign", "put", "confirm", "manifest", "commit"), _SAVES),
    **dict.fromkeys(("lease", "locate", "get"), _LOADS),
    "attempt": ("resume",),
    "telemetry": ("log",),
    "tag": ("tag", "untag"),
    "delete": ("delete",),
    "upload": ("upload",),
    "download": ("download",),
    # What the service asks of S3 and of PostgreSQL.
    "look for object": _SAVES,
    "read object": (*_SAVES, "upload", "download"),
    "write object": ("upload",),
    "write record": (*_SAVES, "upload", "tag", "delete", "resume"),
    "commit in SQL": (*_SAVES, "upload"),
    "retention": (*_SAVES, "upload"),
    **dict.fromkeys(("expire", "release", "mark", "sweep", "forget"), ("save",)),
    # The client's disk.
    "cache": ("save",),
    "spool": ("save_in_background",),
    "stop": ("save_and_stop",),
    "stop after a purge": ("purge_save_and_stop",),
}

SAVE = ["open", "offer", "sign", "put", "confirm", "manifest", "commit"]
COLLECTION = ["expire", "release", "mark", "sweep", "forget"]
SIGNED = ["put", "manifest", "get"]
SERVICE_TO_STORE = ["look for object", "read object", "write object", "write record", "sweep"]

_API = {
    "open": r"PUT .*/uploads/\w+$",
    "offer": r"POST .*/offers$",
    "sign": r"POST .*/uploads/\w+/urls$",
    "confirm": r"POST .*/confirmations$",
    "commit": r"POST .*/commit$",
    "lease": r"POST .*/leases$",
    "locate": r"POST .*/chunks/urls$",
    "attempt": r"POST .*/attempts$",
    "telemetry": r"POST .*/(steps|metrics|messages)$",
    "tag": r".*/tags/\w+$",
    "delete": r"DELETE .*/checkpoints/\d+$",
    "upload": r"POST .*/checkpoints$",
    "download": r"GET .*/download$",
}
API = list(_API)

SQL = {
    "commit in SQL": r"INSERT INTO receipts",
    "retention": r"DELETE FROM entries",
    "expire": r"DELETE FROM leases WHERE [^\0]*expires_at",
    "release": r"DELETE FROM holds",
    "mark": r"UPDATE objects SET [^\0]*delete_after",
    "forget": r"DELETE FROM objects",
}


def of_call(call):
    path, _, query = call.path.partition("?")
    if path.startswith("/v1/"):
        return next((stage for stage, form in _API.items() if re.match(form, f"{call.method} {path}")), None)
    if "/_milepost/" in path:
        return "write record" if call.method == "PUT" and "/records/" in path else None
    if call.method == "HEAD":
        return "look for object"
    # The service signs URLs for its own use too. They last a minute, and a client's here last seconds.
    if "signature=" not in query.lower() or "X-Amz-Expires=60&" in query:
        return {"GET": "read object", "PUT": "write object", "POST": "sweep"}.get(call.method)
    if call.method == "GET":
        return "get"
    # A chunk's header gives its element width, and only a manifest is made of single bytes here.
    return "manifest" if call.body[5:6] == b"\1" else "put"
