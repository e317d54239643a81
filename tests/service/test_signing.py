"""Nothing is sent: boto3's own URLs are the reference, for addresses that no server here can stand for."""

import datetime
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest

from milepost_server.storage import s3, s3_urls


@pytest.mark.parametrize(
    ("endpoint", "region", "prefix", "token"),
    [
        (None, "eu-west-1", "", None),
        (None, None, "a b/é+~%=/", "a/session+token=="),
        ("https://Store.invalid:443", "auto", "prefix/", None),
        ("http://[::1]:9000/behind", None, "k/", "token"),
    ],
)
def test_a_signed_url_is_the_one_that_boto3_would_give(endpoint, region, prefix, token, monkeypatch):
    session = boto3.Session("access/key", "secret+key", token, region)
    client = s3._connect(session, endpoint)
    signer = s3_urls.Signer(client, session.get_credentials(), "bucket", prefix)
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime.datetime(2030, 1, 2))
    for action, method, terms, headers in [
        ("get_object", "GET", {}, {}),
        ("head_object", "HEAD", {}, {}),
        ("put_object", "PUT", {"ContentLength": 7, "ContentMD5": "a+/="}, {"Content-MD5": "a+/="}),
        ("put_object", "PUT", {"ContentLength": 7, "ChecksumCRC32": "b=="}, {"x-amz-checksum-crc32": "b=="}),
    ]:
        wanted = {"Bucket": "bucket", "Key": f"{prefix}some/key", **terms}
        theirs = urlsplit(client.generate_presigned_url(action, wanted, 900))
        ours = urlsplit(signer.url(method, "some/key", 900, headers and headers | {"Content-Length": "7"}))
        assert (ours[:3], parse_qs(ours.query)) == (theirs[:3], parse_qs(theirs.query))
