import json
import re
import time

import numpy as np
import pytest
from fastapi.routing import iter_route_contexts

from milepost import AuthError, ExperimentRun, RemoteCheckpointRecorder
from milepost_server.api.app import create_app
from milepost_server.service import assemble
from milepost_server.settings import Settings

# Every route that is not named here must ask for a token, and by default for the write role.
PUBLIC = {
    *("check_alive", "check_ready", "get_service_metrics"),
    *("openapi", "get_docs"),
    *("get_page", "get_asset", "get_session", "end_session"),
}
SIGNED = {"follow_link", "put_object", "get_object", "get_recoded"}
OF_NO_PROJECT = {"list_projects", "summarize_projects", "issue_ticket", "start_session"}
# Beside every GET, what a read token may do: it must be able to load.
READS = {
    "make_link",
    "take_lease",
    "renew_lease",
    "end_lease",
    "locate_chunks",
    "inspect_chunk",
    *OF_NO_PROJECT,
}
ADMINS = {
    *("create_token", "list_tokens", "revoke_token", "grant_role", "list_audit_events"),
    *("add_webhook", "list_webhooks", "list_failed_deliveries", "remove_webhook"),
    *("list_webhook_hosts", "list_failures", "list_token_names", "list_newest_events"),
    *("delete_run", "delete_project"),
}
PLACEHOLDERS = {"run": "run", "tag": "t", "alias": "a", "digest": "ab" * 32} | dict.fromkeys(
    ("ref", "version", "before", "after", "part"), "1"
)
QUERIES = dict.fromkeys(("get_best_checkpoint", "list_best"), "&metric=m&mode=min")
QUERIES |= dict.fromkeys(("foresee_moving_tag", "foresee_untagging"), "&tag=t")
BODIES = {
    "set_quota": {"quota_bytes": None},
    "create_token": {"role": "read"},
    "grant_role": {"role": "read"},
    "add_webhook": {"url": "http://127.0.0.1:9/"},
    "send_heartbeat": {"attempt": 1},
    "log_steps": [],
    "log_metrics": [],
    "log_messages": [],
    "offer_chunks": {"digests": []},
    "locate_chunks": {"digests": []},
    "sign_objects": {"objects": []},
    "confirm_objects": {"ids": []},
    "commit_part": {"manifest": "ab" * 32, "count": 2},
    "give_up_parts": {"reason": "none"},
    "commit_upload": {"manifest": "ab" * 32},
}


def issue(service, project, role, **fields):
    return service.request("POST", f"/v1/projects/{project}/tokens", json={"role": role, **fields}).json()


def routes_of_the_app(folder):
    with assemble(Settings(data_dir=folder)) as service:
        routes = iter_route_contexts(create_app(service, "any-admin-token-will-do").routes)
        return [(method, route.path_format, route.name) for route in routes for method in route.methods]


def test_every_route_holds_against_every_token_that_should_not_pass(any_database, project, tmp_path):
    service = any_database
    tokens = {role: issue(service, project, role)["token"] for role in ("read", "write", "admin")}
    stranger, revoked = issue(service, f"{project}-other", "admin"), issue(service, project, "admin")
    expired = issue(service, project, "admin", expires_in_secs=0)
    assert service.request("DELETE", f"/v1/projects/{project}/tokens/{revoked['id']}").status == 204
    routes, on_s3 = routes_of_the_app(tmp_path / "app"), "MILEPOST_S3_ENDPOINT" in service.env
    assert {name for *_, name in routes} > PUBLIC | SIGNED | READS | ADMINS
    # The project's deletion comes last, since it revokes the tokens.
    for method, path, name in sorted(routes, key=lambda route: route[2] == "delete_project"):
        values = PLACEHOLDERS | {"project": project}
        url = re.sub(r"{(\w+)}", lambda match, values=values: values.get(match[1], "0123456789ab"), path)
        url += (
            "?expires=9999999999&size=2&checksum=AAAAAA==&signature=0&run_id=0"
            if name in SIGNED
            else "?name=x" + QUERIES.get(name, "")
        )

        def ask(token, method=method, url=url, name=name):
            body = None if method in ("GET", "HEAD", "DELETE") else BODIES.get(name, {})
            if name == "start_session":
                body, token = {"token": token or ""}, None
            return service.request(method, url, token=token, json=body, headers={"Milepost-Page": "1"})

        if name in PUBLIC:
            assert project.encode() not in ask(None).data, name
            continue
        if name in SIGNED:  # no token stands in for a signature
            status = 404 if on_s3 and "/blobs/" in path else 403
            assert [ask(token).status for token in (None, service.token)] == [status] * 2, name
            continue
        refused = (None, "mp_wrong", revoked["token"], expired["token"])
        assert [ask(token).status for token in refused] == [401] * 4, name
        foreign = ask(stranger["token"])
        assert foreign.status == (200 if name in OF_NO_PROJECT else 403), name
        assert f'"{project}"'.encode() not in foreign.data, name
        needed = (
            "admin" if name in ADMINS else "read" if method in ("GET", "HEAD") or name in READS else "write"
        )
        if name.startswith("foresee_"):  # these try a change out
            needed = "write"
        allowed = [] if name == "set_quota" else list(tokens)[list(tokens).index(needed) :]
        assert [role for role, token in tokens.items() if ask(token).status not in (401, 403)] == allowed, (
            name
        )


def test_a_token_lists_only_its_own_project(service, project):
    issue(service, f"{project}-other", "read")
    listed = service.request("GET", "/v1/projects", token=issue(service, project, "read")["token"]).json()
    assert [item["name"] for item in listed["items"]] == [project]


def test_a_read_token_loads_but_cannot_open_a_run_for_writing(service, project):
    with ExperimentRun(f"{project}/run") as run:
        RemoteCheckpointRecorder(run).record({"w": np.arange(3)})
    token = issue(service, project, "read")["token"]
    with ExperimentRun(run.name, token=token, mode="read") as reader:
        assert RemoteCheckpointRecorder(reader).load()["w"].tolist() == [0, 1, 2]
    with pytest.raises(AuthError, match="write role") as caught:
        ExperimentRun(run.name, token=token)
    assert caught.value.code == "forbidden"


def test_a_fork_needs_access_to_its_parent(service, project):
    with ExperimentRun(f"{project}-other/run") as run:
        RemoteCheckpointRecorder(run).record(1)
    with pytest.raises(AuthError):
        ExperimentRun(
            f"{project}/fork", token=issue(service, project, "write")["token"], parent=f"{run.name}@1"
        )


def test_a_token_stops_working_when_it_expires(service, project):
    token = issue(service, project, "read", expires_in_secs=1.5)
    assert service.request("GET", "/v1/projects", token=token["token"]).status == 200
    time.sleep(max(token["expires_at"] - time.time(), 0) + 0.05)
    assert "expired" in service.request("GET", "/v1/projects", token=token["token"]).json()["detail"]


def test_the_command_line_makes_lists_and_revokes_tokens(service, project):
    token = service.cli(
        "token", "create", project, "--role", "read", "--name", "ci", "--expires", "30d"
    ).stdout.strip()
    assert service.request("GET", "/v1/projects", token=token).status == 200
    (listed,) = json.loads(service.cli("token", "list", project, "--json").stdout)
    assert (listed["role"], listed["name"]) == ("read", "ci")
    assert listed["expires_at"] - listed["created_at"] == pytest.approx(30 * 86400)
    assert token not in str(listed)
    assert service.cli("token", "revoke", project, listed["id"]).returncode == 0
    assert service.request("GET", "/v1/projects", token=token).status == 401
    assert "revoked" in service.cli("token", "list", project).stdout


def test_the_command_line_reports_a_bad_token_in_one_line(service, project):
    result = service.cli("token", "list", project, env={"MILEPOST_TOKEN": "mp_wrong"})
    assert (result.returncode, result.stderr) == (4, "milepost: the service does not know this token\n")
