"""URLs of stores and of servers, as people type them."""

import dataclasses
import traceback

import pytest

from kvconn.config.options import Options
from kvconn.config.urls import Location, join_host_port, read_url, without_passwords


def test_only_an_ipv6_host_gets_brackets():
    assert join_host_port("127.0.0.1", 80) == "127.0.0.1:80"
    assert join_host_port("localhost", 80) == "localhost:80"
    assert join_host_port("::1", 80) == "[::1]:80"


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8100", "http://127.0.0.1:8100"),
        (" HTTP://LocalHost:8100/v1/ ", "http://127.0.0.1:8100"),
        ("8100", "http://127.0.0.1:8100"),
        (":8100/", "http://127.0.0.1:8100"),
        ("https://Host/engine/v1/chat/completions", "https://host:443/engine"),
        ("[::1]:8100/v1", "http://[::1]:8100"),
    ],
)
def test_an_engine_has_one_url_however_it_is_typed(typed, url):
    assert read_url(typed) == url
    assert read_url(url) == url


@pytest.mark.parametrize(
    "typed", ["", "http://", "/v1", "h:0", "h:65536", "tcp://h:1", "h:1?a", "h\n:1", "u:word@h:1"]
)
def test_a_bad_url_is_refused_without_showing_a_password(typed):
    with pytest.raises(ValueError, match="not a server's address") as error:
        read_url(typed)
    assert "word@" not in str(error.value)
    assert str(error.value).isprintable()


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        (" FILE:///a b/c%20d#?\n", {"folder": "/a b/c d#?"}),
        ("file://localhost/kv", {"folder": "/kv"}),
        ("redis://cache", {"host": "cache", "port": 6379, "password": None}),
        ("redis://:p@s/s#?@[::1]:7/2", {"host": "::1", "database": 2, "password": "p@s/s#?"}),
        ("rediss://me:p%40@h?ssl_ca_certs=/a%20b", {"user": "me", "password": "p@"}),
        ("mooncake://10.0.0.5?protocol=rdma", {"port": 50051, "settings": {"protocol": "rdma"}}),
        ("s3://kv-cache", {"bucket": "kv-cache", "prefix": "", "settings": {}}),
        (" S3://kv.cache//a b/c%3F/\n", {"bucket": "kv.cache", "prefix": "a b/c?"}),
        ("s3://kvs?region_name=auto&profile=me", {"settings": {"region": "auto", "profile": "me"}}),
        ("s3://kvs/a?endpoint=&region=", {"settings": {}}),
    ],
)
def test_urls_as_people_type_them(url, fields):
    location = Options.parse({"store": url}).store
    assert {name: getattr(location, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("query", "endpoint"),
    [
        ("endpoint=http://minio:9000/", "http://minio:9000"),
        ("endpoint_url=HTTP%3A%2F%2FMinio%3A9000", "http://minio:9000"),
        ("Endpoint-URL=storage.example", "https://storage.example"),
        ("endpoint_override=localhost:9000", "http://localhost:9000"),
        ("endpoint=[::1]:9000/s3/", "http://[::1]:9000/s3"),
    ],
)
def test_an_endpoint_as_people_type_it(query, endpoint):
    location = Options.parse({"store": f"s3://kvs/a/?{query}"}).store
    assert str(location) == f"s3://kvs/a?endpoint={endpoint}"
    assert Options.parse({"store": str(location)}).store == location


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "/dev/shm/kv"}, "use file:///folder"),
        ({"store": "file://kv"}, "absolute path"),
        ({"store": "rdis://:hunter2@h"}, "use file:///folder"),
        ({"store": "redis://:hunter2@h:99999"}, "give a host"),
        ({"store": "redis://:hunter2"}, "give a host"),
        ({"store": "redis://hunter2@h"}, ":PASSWORD@host"),
        ({"store": "redis://h?password=hunter2"}, ":PASSWORD@host"),
        ({"store": "redis://h?pass=hunter2"}, "takes nothing"),
        ({"store": "redis://h:1/0?password=a@hunter2"}, ":PASSWORD@host"),
        ({"store": "s3://KEY:hunter2/x@kvs"}, "AWS_SECRET_ACCESS_KEY"),
        ({"store": "s3://kvs?aws_secret_access_key=hunter2"}, "AWS_SECRET_ACCESS_KEY"),
        ({"store": "s3://kvs?endpoint=http://u:hunter2%40h"}, "endpoint=http://host:9000"),
        ({"store": "s3://minio:9000/kvs"}, "give a bucket"),
        ({"store": "s3://"}, "give a bucket"),
        ({"store": "https://kvs.storage.example"}, "s3://bucket/prefix"),
        ({"store": "s3://kvs/a/%2E./b"}, "give a prefix"),
        ({"store": "s3://kvs/a%0Ab"}, "give a prefix"),
        ({"store": "s3://kvs/" + "é" * 451}, "at most 900 bytes"),
        ({"store": "s3://kvs?region=EU (Ireland)"}, "region=eu-west-1"),
        ({"store": "s3://kvs?host=h"}, "takes endpoint, region and profile"),
        ({"backend": "redis://:hunter2@h"}, "choose one of"),
        ({"backend": "store"}, "needs the option store"),
        ({"store": "redis://h", "store_size": "1GiB"}, "maxmemory"),
        ({"store": "file:///kv", "store_size": 10}, "1MiB to"),
    ],
)
def test_bad_settings_name_the_fix_and_no_password(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        Options.parse(options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "http://u:hunter2@h",
        "u:hunter2@h/8",
        "http://u:hunter2",
        "http://h?key=hunter2",
        "http://u:hunter2%40h",
        "mooncake://h?metadata=http://u:hunter2%40h:1",
    ],
)
def test_no_option_repeats_a_password_that_it_refuses(text):
    names = {field.name for field in dataclasses.fields(Options)} - {
        "store_namespace",
        "secret_file",
    }
    for settings in [{text: 1}, *({name: text} for name in names)]:
        with pytest.raises(ValueError) as caught:
            Options.parse(settings)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_password_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("KVCONN_STORE_PASSWORD", "hunter2\n")
    options = Options.parse({"store": "redis://me@h"})
    assert options.store.password == "hunter2"
    assert "hunter2" not in f"{options} {options.store}"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("{'store': 'redis://:a@'b'@h'}", "{'store': 'redis://***@h'}"),
        ("redis://u:1'x@h?password=hunter2", "redis://***@"),
        ("redis://h:1?password=a@hunter2", "redis://***@"),
        ("{'store': 'redis://h:1/2', 'name': 'me@v2'}", None),
        ("GET http://u:p/w@h:1/v1 failed", "GET http://***@h:1/v1 failed"),
        ("https://token@h", "https://***@h"),
        ("{'proxy': 'u:p w@h', 'lease': 1}", "{'proxy': '***@h', 'lease': 1}"),
        ('{"url":"http://u:1/w@h"}', '{"url":"http://***@h"}'),
        ("http://h/?a=1&api_key=hunter2 failed", "http://h/?a=1&api_key=*** failed"),
        ("http://h:8000/a@b, http://[::1]:80 and {'url': 'h:1', 'by': 'me@h'}", None),
        ("{'store': 's3://KEY:hunter2/+x@kvs'}", "{'store': 's3://***@kvs'}"),
        ("{'store': 's3://kvs?secret_key=a/b+c'}", "{'store': 's3://kvs?secret_key=***'}"),
        ("s3://kvs?AWSAccessKeyId=K&x-amz-security-token=t", "s3://kvs?AWSAccessKeyId=***"),
        ("{'store': ['file:///a', 'redis://h'], 'name': 'me@v2'}", None),
        ("{'store': ['redis://:a@g', 'rediss://u:b@h']}", "{'store': ['redis://***@h']}"),
        ("{'store': ['file:///a', ':p,w@h']}", "{'store': ['file:///a', '***@h']}"),
        ("""{'store': '["file:///a", ":pw@h"]'}""", """{'store': '***@h"]'}"""),
        (r'{"store":"[\"file:///a\",\":pw@h\"]"}', r'{"store":"[\"file:///a\",\"***@h\"]"}'),
        ("['redis://:a@h', 's3://kvs?secret=b@hunter2']", "['redis://***@"),
        ("@" + "'store': [" * 20_000, None),
        ("@" + "http://" * 200_000, None),
        ("@" + "redis://" * 200_000, None),  # A quadratic search would take minutes.
    ],
    ids=range(22),
)
@pytest.mark.timeout(20)
def test_a_line_of_the_log_loses_its_password_and_no_more(line, shown):
    """Where `shown` is None, the line stays as it is."""
    assert without_passwords(line) == (shown or line)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/kv&endpoint=http://127.0.0.1:9000", "put a \\? before the first setting"),
        ("s3://bucket/kv/endpoint_url=http://127.0.0.1:9000", "put a \\? before the first setting"),
        ("s3://127.0.0.1/bucket", "give a bucket and, if need be, a server"),
        ("s3://localhost/bucket", "give a bucket and, if need be, a server"),
    ],
)
def test_a_misplaced_s3_server_is_not_taken_for_a_place_at_amazon(url, message):
    with pytest.raises(ValueError, match=message):
        Location.parse(url)
