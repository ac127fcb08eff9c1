"""Downloads, and the hosts that a server may fetch from. Only hosts that these tests start are ever contacted."""

import gzip
import shutil
import socket
import ssl
import subprocess
import sys
import zlib

import pytest
from PIL import Image
from support.hosts import hosting, saved, trickle

from turbo import EngineConfig, RequestError
from turbo.text.images import Attachment
from turbo.vl import fetch, load_image
from turbo.vl.limits import Guard, Refusal, host_name, is_public
from turbo.vl.originals import Originals

FILE = saved(Image.new("RGB", (3, 2)))
FLAG = "--allowed-media-domains"


def size_of(url, guard=None, **limits):
    with Originals(EngineConfig(**limits), guard) as originals:
        originals.open([Attachment(url, "here")])
        return originals.sizes[0]


def guard(*domains, max_bytes=2**20):
    return Guard(domains or None, max_bytes)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def host():
    pages = {"/a.png": FILE, "/1": "/a.png", "/2": "1", "/3": "/2", "/4": "/3", "/%E5%9B%BE%201.png?a=b": FILE}
    with hosting(pages | {"/slow": trickle(b".", 0.02), "/endless": trickle(bytes(4096), 0.001)}) as host:
        yield host


@pytest.fixture
def names(monkeypatch):
    """What names resolve to, at each lookup in turn. 127.0.0.1 counts as public, and 10.0.0.0/8 does not."""
    answers = {}

    async def resolve(name, port):
        return answers[name].pop(0)

    monkeypatch.setattr(fetch, "resolve", resolve)
    monkeypatch.setattr("turbo.vl.limits.is_public", lambda address: address == "127.0.0.1")
    return answers


def test_only_public_addresses_are_public():
    private = [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
        *("198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%lo", "fc00::1", "fec0::1"),
        *("ff0e::1", "::ffff:127.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"),
    ]
    public = ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]
    assert list(filter(is_public, private + public)) == public


def test_a_list_of_hosts_excludes_all_others():
    listed = guard("Images.Example.", "[::1]", "图.example")
    assert all(listed.trusts(host_name(host)) for host in ("images.example", "IMAGES.example.", "0::1", "图.example"))
    for host in ("example", "a.images.example", "images.example.org", "127.0.0.1"):
        with pytest.raises(Refusal, match=FLAG):
            listed.trusts(host)


def test_loopback_is_refused_in_any_spelling_and_never_contacted(host):
    spellings = ["127.0.0.1", "localhost", "LOCALHOST.", "127.1", "2130706433", "0x7f.1", "0177.0.0.1", "①②⑦.0。0.1"]
    for name in (*spellings, "[::ffff:127.0.0.1]", "a.example@127.0.0.1"):
        with pytest.raises(RequestError, match=f"^here: image 1 .*{FLAG}"):
            size_of(f"http://{name}:{host.server_port}/a.png", guard())
    assert host.requests == []
    assert size_of(host.url + "/a.png", guard("127.0.0.1")) == load_image(host.url + "/a.png").size == (3, 2)


def test_the_address_that_was_checked_is_the_one_that_is_used(host, names):
    names["a.example"] = [["127.0.0.1"]]  # a second lookup would fail
    assert size_of(f"http://a.example:{host.server_port}/a.png", guard()) == (3, 2)
    assert host.requests[0][1]["host"] == f"a.example:{host.server_port}"


def test_one_private_address_among_a_names_refuses_it(host, names):
    names["a.example"] = [["127.0.0.1", "10.0.0.1"]]
    with pytest.raises(RequestError, match=FLAG):
        size_of(f"http://a.example:{host.server_port}/a.png", guard())
    assert host.requests == []


def test_each_redirect_is_checked(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    host.pages |= {"/away": f"http://localhost:{host.server_port}/a.png", "/file": path.as_uri()}
    for page, cause in (("/away", FLAG), ("/file", "http or https")):
        with pytest.raises(RequestError, match=cause):
            size_of(host.url + page, guard("127.0.0.1"))
    assert [path for path, _ in host.requests] == ["/away", "/file"]


def test_a_redirect_from_a_public_address_to_a_private_one_is_refused(host, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr("turbo.vl.limits.is_public", lambda address: next(verdicts))
    with pytest.raises(RequestError, match=FLAG):
        size_of(host.url + "/1", guard())
    assert len(host.requests) == 1


def test_a_certificate_is_checked_against_the_name(tmp_path, names, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl to make a certificate")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=a"
    subprocess.run([*make.split(), "-addext", "subjectAltName=DNS:a.example"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setattr(fetch, "_tls", lambda: ssl.create_default_context(cafile=tmp_path / "cert"))
    names |= {"a.example": [["127.0.0.1"]], "b.example": [["127.0.0.1"]]}
    with hosting({"/a.png": FILE}, tls) as host:
        assert size_of(f"https://a.example:{host.server_port}/a.png", guard()) == (3, 2)
        with pytest.raises(RequestError, match="certificate"):
            size_of(f"https://b.example:{host.server_port}/a.png", guard())


def test_only_the_callers_own_images_go_through_a_proxy(host, monkeypatch):
    with hosting({host.url + "/a.png": saved(Image.new("RGB", (5, 5)))}) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.url)
        assert (size_of(host.url + "/a.png"), size_of(host.url + "/a.png", guard("127.0.0.1"))) == ((5, 5), (3, 2))


def test_a_proxy_that_cannot_be_used_is_the_images_fault(host, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setitem(sys.modules, "socksio", None)
    for scheme in ("socks5", "gopher"):
        monkeypatch.setenv("http_proxy", host.url.replace("http", scheme))
        with pytest.raises(RequestError, match=r"image 1 .*cannot be fetched: .*proxy"):
            size_of(host.url + "/a.png")


def test_a_url_may_be_typed_loosely(host):
    assert size_of(f" HTTP://me:p%40ss@127.0.0.1:{host.server_port}/图 1.png?a=b#top\n") == (3, 2)
    assert host.requests[0][1]["authorization"] == "Basic bWU6cEBzcw=="


def packed(data, encoding="gzip"):
    def answer(handler):
        handler.send_response(200)
        handler.send_header("content-encoding", encoding)
        handler.end_headers()
        handler.wfile.write(data)

    return answer


def test_a_file_that_comes_packed_is_unpacked_within_the_limit(host):
    host.pages |= {"/gzip": packed(gzip.compress(FILE)), "/deflate": packed(zlib.compress(FILE), "deflate")}
    host.pages |= {"/large": packed(gzip.compress(FILE + bytes(10**6))), "/bad": packed(FILE)}
    for path in ("/gzip", "/deflate"):
        assert size_of(host.url + path, max_image_bytes=len(FILE) + 30) == (3, 2)
    for path, cause in (("/large", "--max-image-bytes"), ("/bad", "cannot be fetched")):
        with pytest.raises(RequestError, match=cause):
            size_of(host.url + path, max_image_bytes=10**5)


def test_a_server_reads_no_local_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for source in (str(path), path.as_uri(), str(tmp_path / "missing.png"), None, 7):
        with pytest.raises(RequestError, match="reads no local files"):
            size_of(source, guard("localhost"))


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [
        ("/missing", {}, "the status 404"),
        ("/4", {}, "limit of 3 redirects .--max-image-redirects"),
        ("/slow", {"image_timeout": 0.2}, "limit of 0.2 s .--image-timeout"),
        ("/a.png", {"max_image_bytes": 10}, "limit of 10 bytes .--max-image-bytes"),
        ("/endless", {"max_image_bytes": "20KiB"}, "limit of 20480 bytes .--max-image-bytes"),
        ("/endless", {}, "limit of 50000 bytes .--max-queued-image-bytes"),
        ("/3", {"max_image_pixels": 5}, "3x2 pixels, over the limit of 5 .--max-image-pixels"),
        ("/a.png", {"max_images": 0}, "limit of 0 images in a prompt .--max-images"),
    ],
)
def test_a_refusal_names_the_image_and_the_limit(host, path, limits, cause):
    allowed = guard("127.0.0.1", max_bytes=50_000)
    with pytest.raises(RequestError, match=f"^here: image 1 .{host.url}{path}. .*{cause}"):
        size_of(host.url + path, allowed, **limits)
    assert allowed.held_bytes == 0


def test_a_url_that_leads_nowhere_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in (
            f"http://127.0.0.1:{closed.getsockname()[1]}/",
            "http://",
            "http://[",
            "http://a b/",
            "http://a:b/",
        ):
            with pytest.raises(RequestError, match="image 1"):
                size_of(url)
