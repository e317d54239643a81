import re
import time

import pytest

PAGE = {"Milepost-Page": "1"}


def issue(service, project, role, **fields):
    return service.request("POST", f"/v1/projects/{project}/tokens", json={"role": role, **fields}).json()


def sign_in(service, headers=PAGE, query="", **proof):
    return service.request("POST", f"/ui/session{query}", token=None, json=proof, headers=headers)


def visitor(service, **proof):
    """Makes requests with nothing but a session's cookie."""
    cookie = sign_in(service, **proof).headers["Set-Cookie"].partition(";")[0]

    def request(method, path, headers=PAGE, cookie=cookie, **options):
        return service.request(method, path, token=None, headers={"Cookie": cookie, **headers}, **options)

    request.cookie = cookie
    return request


def test_the_cookie_is_guarded_and_does_not_hold_the_token(service):
    plain = sign_in(service, token=service.token).headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=strict", "Path=/"} <= set(plain.split("; "))
    assert "Secure" not in plain
    assert service.token not in plain
    for sign in ({"Origin": "https://127.0.0.1"}, {"X-Forwarded-Proto": "https"}):
        reply = sign_in(service, PAGE | sign, "?path=/a/b/", token=service.token)
        assert {"Secure", "Path=/a/b/"} <= set(reply.headers["Set-Cookie"].split("; "))


@pytest.mark.parametrize(
    ("proof", "query", "status"),
    [
        ({"token": "mp_wrong"}, "", 401),
        ({}, "", 401),
        ({"ticket": ".99999999999.é"}, "", 401),
        ({"token": "x" * 2000}, "", 422),
        ({"token": "\ud800"}, "", 422),
        ({"token": "admin-token-of-the-tests"}, "?path=/%3BDomain=x", 422),
    ],
    ids=["wrong", "none", "forged", "long", "surrogate", "path"],
)
def test_a_bad_sign_in_gives_no_cookie(service, proof, query, status):
    body = repr(proof).replace("'", '"').encode()
    reply = service.request("POST", f"/ui/session{query}", token=None, body=body, headers=PAGE)
    assert (reply.status, reply.headers.get("Set-Cookie")) == (status, None)


def test_a_session_acts_only_for_the_pages_own_script(service, project):
    request, run = visitor(service, token=service.token), f"/v1/projects/{project}/runs/run"
    assert request("PUT", run, {}).status == 403
    for site in ("same-site", "cross-site"):
        foreign = PAGE | {"Sec-Fetch-Site": site}
        assert [request(method, run, foreign).status for method in ("PUT", "GET")] == [403, 403]
    assert request("GET", run, {}).status == 404
    assert request("PUT", run).status == 201
    assert sign_in(service, {"Cookie": "a=b"}, token=service.token).status == 403
    asked = request("OPTIONS", run, {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "PUT"})
    assert "Access-Control-Allow-Origin" not in asked.headers


def test_a_session_may_do_no_more_than_its_token_and_never_makes_another(service, project):
    run = f"/v1/projects/{project}/runs/run"
    service.request("POST", f"{run}/checkpoints?filename=a", body=b"bytes")
    reader = visitor(service, token=issue(service, project, "read")["token"])
    assert reader("GET", "/ui/session").json() == {
        "project": project,
        "writes": False,
        "reads": [project],
        "oversees": [],
    }
    assert reader("GET", f"{run}/checkpoints/1/download", {}).data == b"bytes"
    changes = {"PUT": "/checkpoints/1/tags/t", "DELETE": "/checkpoints/1", "POST": "/attempts", "PATCH": ""}
    assert {reader(method, run + path, json={}).status for method, path in changes.items()} == {403}

    stranger = visitor(service, token=issue(service, f"{project}-other", "admin")["token"])
    assert [row["name"] for row in stranger("GET", "/ui/projects").json()] == [f"{project}-other"]
    entry = "runs/run/checkpoints/1"
    lists = "runs", "stored", "table", "choices", "best?metric=loss&mode=min"
    for route in (*lists, "runs/run/timeline", "runs/run/repeats", f"{entry}/contents", f"{entry}/diff/1"):
        path = f"/ui/projects/{project}/{route}"
        asked = [reader("GET", path), stranger("GET", path), service.request("GET", path, token=None)]
        assert [reply.status for reply in asked] == [200, 403, 401]

    admin = visitor(service, token=service.token)
    assert admin("POST", f"/v1/projects/{project}/tokens", json={"role": "read"}).status == 403
    assert admin("POST", "/ui/tickets").status == 403
    name, _, value = reader.cookie.partition("=")
    for altered in (value[value.index(".") :], value.replace(".", ".9", 1), value[:-1], ""):
        assert reader("GET", "/v1/projects", cookie=f"{name}={altered}").status == 401


def test_only_an_admins_session_reads_an_admins_lists(service, project):
    admin, writer = (
        visitor(service, token=issue(service, project, role)["token"]) for role in ("admin", "write")
    )
    stranger = visitor(service, token=issue(service, f"{project}-other", "admin")["token"])
    for route in ("webhooks", "failures", "tokens", "audit"):
        path = f"/ui/projects/{project}/{route}"
        assert [each("GET", path).status for each in (admin, writer, stranger)] == [200, 403, 403]
    assert admin("GET", f"/v1/projects/{project}/webhooks").status == 403
    assert admin("POST", f"/v1/projects/{project}/tokens", json={"role": "read"}).status == 403


def test_a_session_ends_with_its_token(service, project):
    revoked, brief = issue(service, project, "write"), issue(service, project, "write", expires_in_secs=2)
    requests = [visitor(service, token=token["token"]) for token in (revoked, brief)]
    assert [request("GET", "/v1/projects").status for request in requests] == [200, 200]
    service.request("DELETE", f"/v1/projects/{project}/tokens/{revoked['id']}")
    time.sleep(max(brief["expires_at"] - time.time(), 0) + 0.05)
    for request, word in zip(requests, ("revoked", "expired"), strict=True):
        assert word in request("GET", "/v1/projects").json()["detail"]
        assert request("GET", "/ui/session").json() is None


def test_a_ticket_only_starts_a_session_and_only_until_it_expires(service):
    fresh, stale = (service.request("POST", f"/ui/tickets?secs={secs}").json()["ticket"] for secs in (60, 0))
    request = visitor(service, ticket=fresh)
    name, _, session = request.cookie.partition("=")
    assert request("GET", "/v1/projects").status == 200
    assert request("GET", "/v1/projects", cookie=f"{name}={fresh}").status == 401
    assert service.request("GET", "/v1/projects", token=fresh).status == 401
    assert sign_in(service, ticket=session).status == 401
    assert "expired" in sign_in(service, ticket=stale).json()["detail"]


def test_the_page_has_a_strict_policy_and_stays_out_of_the_api_document(service):
    page = service.request("GET", "/", token=None)
    policy = page.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|\*|data:|http", policy)
    assert (
        service.request("GET", "/", token=None, headers={"If-None-Match": page.headers["ETag"]}).status == 304
    )
    assert service.request("GET", "/ui/static/..%2Fassets.py", token=None).status == 404
    assert not [path for path in service.request("GET", "/openapi.json").json()["paths"] if "/ui" in path]
