"""One suite over the folder and the S3 servers, through the URLs that a client would use."""

import time
import uuid

import pytest
import urllib3

from milepost_core.protocol.uploads import checksum

BODY = b"some bytes of a chunk"
DIGEST = "12" * 32


class Protocol:
    def __init__(self, service, project):
        self.service, self.project = service, f"/v1/projects/{project}"
        self.upload = f"{self.project}/runs/run/uploads/{uuid.uuid4().hex}"
        service.request("PUT", f"{self.project}/runs/run")
        self.checksum = service.request("PUT", self.upload).json()["checksum"]

    def sign(self, digest=DIGEST, base=None):
        new = {"digest": digest, "size": len(BODY), "checksum": checksum(self.checksum, BODY), "base": base}
        return self.service.request("POST", f"{self.upload}/urls", json={"objects": [new]}).json()

    def send(self, method, url, headers=None, body=None):
        url = url if "://" in url else f"{self.service.url}/{url}"
        with urllib3.PoolManager(retries=False) as http:
            return http.request(method, url, headers=headers, body=body)

    def put(self, signed, body=BODY):
        return self.send("PUT", signed["url"], signed["headers"], body).status

    def confirm(self, signed):
        return self.service.request(
            "POST", f"{self.upload}/confirmations", json={"ids": [signed["id"]]}
        ).json()

    def store(self, digest=DIGEST, base=None):
        (signed,) = self.sign(digest, base)["puts"]
        assert self.put(signed) == 200
        assert self.confirm(signed) == {"absent": []}

    def missing(self):
        return self.service.request("POST", f"{self.upload}/offers", json={"digests": [DIGEST]}).json()[
            "missing"
        ]

    def locate(self):
        return self.service.request("POST", f"{self.project}/chunks/urls", json={"digests": [DIGEST]}).json()[
            "urls"
        ]


@pytest.fixture
def protocol(any_service, project):
    return Protocol(any_service, project)


def test_a_confirmed_object_is_known_and_can_be_fetched_without_a_token(protocol):
    assert protocol.missing() == [DIGEST]
    protocol.store()
    assert protocol.missing() == []
    assert protocol.send("GET", protocol.locate()[DIGEST]).data == BODY


@pytest.mark.parametrize("body", [BODY.upper(), BODY + b"!", BODY[:-1]], ids=["changed", "longer", "shorter"])
def test_the_store_refuses_a_body_other_than_the_one_signed_for(protocol, body):
    (signed,) = protocol.sign()["puts"]
    assert protocol.put(signed, body) >= 400
    assert protocol.confirm(signed) == {"absent": [signed["id"]]}
    assert protocol.missing() == [DIGEST]
    assert protocol.locate() == {}


def test_a_signed_url_reaches_no_other_key_and_allows_no_other_method(protocol):
    (signed,) = protocol.sign()["puts"]
    assert protocol.put(signed | {"url": signed["url"].replace(DIGEST, "34" * 32)}) == 403
    protocol.store()
    assert protocol.send("PUT", protocol.locate()[DIGEST], body=b"other").status >= 400
    assert protocol.send("GET", protocol.locate()[DIGEST]).data == BODY


def test_another_project_does_not_learn_of_a_chunk(protocol, any_service, project):
    protocol.store()
    other = Protocol(any_service, f"{project}-other")
    assert other.missing() == [DIGEST]
    assert other.locate() == {}


def test_a_difference_needs_a_stored_base_and_never_makes_a_chain(protocol):
    base, difference, third = DIGEST, "34" * 32, "56" * 32
    assert protocol.sign(difference, base) == {"puts": [], "refused": [difference], "stored": []}
    protocol.store(base)
    protocol.store(third)
    protocol.store(difference, base)
    assert protocol.sign("78" * 32, difference)["refused"] == ["78" * 32]
    assert protocol.sign(base, third) == {"puts": [], "refused": [], "stored": [base]}


def test_a_commit_without_its_manifest_publishes_nothing(protocol):
    reply = protocol.service.request("POST", f"{protocol.upload}/commit", json={"manifest": DIGEST})
    assert (reply.status, reply.json()["code"]) == (409, "upload_incomplete")
    assert protocol.service.request("GET", f"{protocol.project}/runs/run/checkpoints").json()["items"] == []


def test_the_cheap_checksum_is_used_only_where_the_store_enforces_it(protocol, request):
    assert protocol.checksum == ("md5" if "seaweedfs" in request.node.callspec.id else "crc32")


def test_the_folder_stores_urls_expire(new_service):
    protocol = Protocol(new_service(MILEPOST_URL_TTL_SECS="1"), "project")
    (signed,) = protocol.sign()["puts"]
    time.sleep(2.1)
    assert protocol.put(signed) == 403
