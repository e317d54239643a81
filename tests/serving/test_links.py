import json
import re

import numpy as np
import pytest
import safetensors.numpy
import urllib3

import milepost
from milepost import InvalidRequest, NotFound, RemoteCheckpointRecorder
from tests.rig.waiting import eventually

ODD = "a folder/50% & more?#ü.bin"


def get(url, method="GET", **headers):
    with urllib3.PoolManager(retries=False) as http:
        return http.request(method, url, headers=headers)


@pytest.fixture
def run(recorder, tmp_path):
    (tmp_path / "saved" / "a folder").mkdir(parents=True)
    (tmp_path / "saved" / ODD).write_bytes(b"0123456789")
    (tmp_path / "saved" / "private").write_bytes(b"not for the link")
    recorder.record_files(tmp_path / "saved")
    return recorder.run.name


def test_a_link_gives_its_file_with_ranges_and_stays_with_its_version(run, recorder, service, proxy):
    url = milepost.link(f"{run}@latest", ODD)
    recorder.record({"w": np.ones(2)})
    assert url.startswith(proxy.url) and service.token not in url
    assert get(url).data == b"0123456789"
    assert get(url, Range="bytes=2-4").data == b"234"
    assert get(url.replace(proxy.url, service.url), "HEAD").headers["Content-Length"] == "10"
    assert url.partition("signature=")[2] not in service.log()
    whole = json.loads(service.cli("link", run, "--expires", "5m", "--json").stdout)["url"]
    assert safetensors.numpy.load(get(whole).data)["w"].tolist() == [1, 1]


def test_a_link_opens_nothing_else(run, recorder):
    url = milepost.link(run, ODD)
    recorder.record({"w": np.ones(2)})
    others = [re.sub("file=[^&]*", to, url) for to in ("file=private", "", "file=")]
    others += [url.replace("/run/1/", "/run/2/"), url.replace("/run/", "/other/"), url[:-1], f"{url}ü"]
    assert {get(other).status for other in others} == {403}


def test_a_link_ends_with_its_time_its_token_or_its_run(run, service, project, open_run, tmp_path):
    brief = milepost.link(run, "private", expires_in_secs=1)
    eventually(lambda: b"has expired" in get(brief).data)

    token = service.request("POST", f"/v1/projects/{project}/tokens", json={"role": "read"}).json()
    url = milepost.link(run, "private", token=token["token"])
    assert get(url).status == 200
    service.request("DELETE", f"/v1/projects/{project}/tokens/{token['id']}")
    assert get(url).status == 401

    url = milepost.link(run, "private")
    assert service.request("DELETE", f"/v1/projects/{project}/runs/run?force=true").status == 204
    RemoteCheckpointRecorder(open_run()).record_files(tmp_path / "saved")
    assert get(url).status == 404


def test_a_link_to_nothing_or_for_too_long_is_refused(run):
    with pytest.raises(NotFound, match="no file 'absent'"):
        milepost.link(run, "absent")
    with pytest.raises(InvalidRequest, match="7 days"):
        milepost.link(run, expires_in_secs=8 * 86400)
