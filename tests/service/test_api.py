import numpy as np
import pytest

from milepost import ExperimentRun, RemoteCheckpointRecorder


def walk(service, path):
    pages, cursor = [], ""
    while cursor is not None:
        page = service.request("GET", f"{path}&cursor={cursor}" if cursor else path).json()
        pages.append(page["items"])
        cursor = page["next"]
    return pages


def test_a_run_is_created_changed_listed_and_deleted(any_database, project):
    request, path = any_database.request, f"/v1/projects/{project}/runs/lr=0.1,bs=32"
    assert request("GET", path).json()["code"] == "run_not_found"
    created = request("PUT", path, json={"config": {"lr": 0.1, "note": "a\0b"}})
    assert (created.status, request("PUT", path).status) == (201, 200)
    changed = request("PATCH", path, json={"config": {"bs": 32}, "retention": {"keep_last": 2}}).json()
    assert changed["config"] == {"lr": 0.1, "note": "a\0b", "bs": 32}
    assert changed["retention"]["keep_last"] == 2
    assert request("GET", f"/v1/projects/{project}/runs").json() == {"items": [changed], "next": None}
    assert request("DELETE", path).status == 204
    assert request("GET", f"/v1/projects/{project}/runs").json()["items"] == []
    assert request("PUT", path).json()["id"] != created.json()["id"]


def test_lists_come_in_pages_with_nothing_missed_or_doubled(any_database, project):
    for name in "edcba":
        with ExperimentRun(f"{project}/{name}") as run:
            pass
    runs = walk(any_database, f"/v1/projects/{project}/runs?limit=2")
    assert [[item["name"] for item in page] for page in runs] == [["a", "b"], ["c", "d"], ["e"]]
    with ExperimentRun(run.name) as run:
        for step in range(4):
            RemoteCheckpointRecorder(run).record(step, step=step % 2)
    for query, expected in {
        "": [[1, 2], [3, 4]],
        "&order=newest": [[4, 3], [2, 1]],
        "&step=1": [[2, 4]],
    }.items():
        pages = walk(any_database, f"/v1/projects/{project}/runs/a/checkpoints?limit=2{query}")
        assert [[item["version"] for item in page] for page in pages] == expected


def test_a_page_of_large_items_ends_early_and_the_next_goes_on(any_database, project, open_run):
    large, runs = {"text": "é" * 450_000}, f"/v1/projects/{project}/runs"
    recorder = RemoteCheckpointRecorder(open_run("0", config=large))
    for number in range(1, 7):
        recorder.record(number, metadata=large)
        any_database.request("PUT", f"{runs}/{number}", json={"config": large})
    any_database.request("POST", f"{runs}/0/messages", json=[{"text": "é" * 65_536}] * 40)
    for path, lengths in {"": [5, 2], "/0/checkpoints": [5, 1], "/0/messages": [32, 8]}.items():
        assert list(map(len, walk(any_database, f"{runs}{path}?limit=1000"))) == lengths
    assert [entry.version for entry in recorder.entries()] == [1, 2, 3, 4, 5, 6]


def test_a_ref_names_one_entry_and_no_checkpoint_yet_has_its_own_code(any_database, project):
    def get(ref):
        return any_database.request("GET", f"/v1/projects/{project}/runs/run/checkpoints/{ref}").json()

    with ExperimentRun(f"{project}/run") as run:
        assert get("latest")["code"] == "no_checkpoint_yet"
        recorder = RemoteCheckpointRecorder(run)
        recorder.record(
            {"a": {"w": np.ones(2)}}, "model", tags=["good"], metrics={"loss": 1, "odd": float("inf")}
        )
        recorder.record(2, "other", metrics={"loss": float("nan")})
    assert get("1")["tensor_names"] == ["a.w"]
    assert get("1")["metrics"] == {"loss": 1, "odd": "Infinity"}
    assert get("latest")["metrics"] == {"loss": "NaN"}
    (listed,) = walk(any_database, f"/v1/projects/{project}/runs/run/checkpoints")
    bare = {"tensor_names": None, "files": None}
    assert [entry | bare for entry in listed] == [get(f"{version}?tensor_names=false") for version in (1, 2)]
    for ref in ("latest?name=model", "latest?tag=good", "tag:good", "best?metric=loss&mode=max"):
        assert get(ref)["version"] == 1
    assert get("3")["code"] == get("latest?tag=none")["code"] == "checkpoint_not_found"


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "words"),
    [
        ("PUT", "", b'{"retention": {"keep_last": 0}}', 422, "retention.keep_last"),
        ("PUT", "", b'{"retention": {"keep_lats": 3}}', 422, "keep_lats is not a known field"),
        ("PUT", "", b'{"retention": {"keep_best": 1}}', 422, "needs the name of a metric"),
        ("PUT", "", b'{"config": ', 422, "not valid JSON"),
        ("PUT", "", b'{"config": {"a": "\\ud800"}}', 422, "config"),
        ("PUT", "", b"[" * 100_000, 422, "nested too deep"),
        ("PUT", "", b'{"parent": "nowhere"}', 422, "project/run"),
        ("PUT", "%20x", None, 422, "letters, digits"),
        ("PUT", "%2F..%2Fother", None, 404, "Not Found"),
        ("PATCH", "", b'{"reason": "a\\u0000b", "state": "failed"}', 422, "reason"),
        ("GET", "/checkpoints/first", None, 422, "'latest'"),
        ("GET", "/checkpoints/" + "9" * 19, None, 422, "63 bits"),
        ("DELETE", "/checkpoints/latest?version=2", None, 422, "version is not a known parameter"),
        ("GET", "/checkpoints/best", None, 422, "no retention metric"),
        ("GET", "/checkpoints?limit=0", None, 422, "limit"),
        ("GET", "/checkpoints?cursor=x", None, 422, "cursor"),
        ("GET", "/checkpoints?name=a%00b", None, 422, "control character"),
        ("GET", "/steps?first_step=-1", None, 422, "first_step"),
        ("GET", "/steps/analysis?window=0", None, 422, "window"),
        ("GET", "/steps/analysis?multiplier=nan", None, 422, "multiplier"),
        ("PUT", "/checkpoints/1/tags/.hidden", None, 422, "tag"),
        ("POST", "/steps?attempt=9", b"[]", 409, "no attempt 9"),
        ("POST", "/steps", b" " * (33 << 20), 413, "32 MiB"),
        ("POST", "/metrics", b'[{"name": "a", "steps": [1], "values": []}]', 422, "1 steps but 0 values"),
        ("POST", "/uploads/unopened1/offers", b'{"digests": []}', 409, "not open"),
        ("POST", "", None, 405, "not allowed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_problem_document_that_names_the_fault(
    service, project, method, route, body, status, words
):
    path = f"/v1/projects/{project}/runs/run"
    before = service.request("PUT", path).json()
    curls_default = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = service.request(method, path + route, body=body, headers=curls_default)
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/problem+json")
    assert words in reply.json()["detail"]
    assert reply.json()["status"] == status
    assert service.request("GET", path).json() == before


def test_the_openapi_document_types_and_describes_every_operation(service):
    document = service.request("GET", "/openapi.json", token=None).json()
    schemas = document["components"]["schemas"]

    def references(value):
        if isinstance(value, dict) and "$ref" in value:
            yield value["$ref"].rpartition("/")[2]
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from references(inner)

    assert set(references(document)) == set(schemas)
    assert "HTTPValidationError" not in schemas
    for path, methods in document["paths"].items():
        for operation in methods.values():
            assert operation["description"]
            assert bool(operation.get("security")) == path.startswith("/v1"), path
            for status, response in operation["responses"].items():
                contents = response.get("content", {}).values()
                assert status == "204" or (contents and all(content["schema"] for content in contents)), path
