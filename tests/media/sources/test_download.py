"""Live downloads. Every URL here leads to a loopback server that the test itself started."""

import gzip
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import tracemalloc
from functools import partial

import anyio
import pytest

from media import MediaError, MediaTooLarge
from media._sources import retries
from tests.media.origin import Origin
from tests.media.samples import data_uri

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF", (0.001,) * len(retries.BACKOFF))


@pytest.fixture
def listed(make_loader):
    return partial(make_loader, allowed_media_domains=("127.0.0.1", "a.test", "b.test"))


@pytest.fixture
def lookups(monkeypatch):
    """Stands in for DNS: names under .test lead to loopback. Lists the names asked for."""
    names = []

    async def getaddrinfo(host, port, **options):
        names.append(host)
        if not host.endswith(".test"):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(anyio, "getaddrinfo", getaddrinfo)
    return names


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    folder = tmp_path_factory.mktemp("tls")
    command = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2
        -keyout key.pem -out cert.pem -subj /CN=a.test -addext subjectAltName=DNS:a.test"""
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture
def tls_origin(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with Origin(context) as origin:
        yield origin


def named(url, host):
    return url.replace("127.0.0.1", host)


async def test_download_is_charged_in_full_and_ignores_proxies(origin, listed, monkeypatch):
    body, charges = bytes(range(256)) * 4096, []
    with Origin() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url(""))
        assert await listed().read(origin.serve(body) + "?a=1#b", charges.append) == body
    assert (sum(charges), proxy.requests, origin.requests[0][0]) == (len(body), [], "/0?a=1")


@pytest.mark.parametrize("error", [OSError(), ValueError(), KeyError(), TimeoutError()], ids=repr)
async def test_error_from_charge_passes_through_and_hangs_up(error, origin, listed):
    def charge(n):
        raise error

    with pytest.raises(type(error)) as caught:
        await listed().read(origin.drip(), charge)
    assert caught.value is error
    await origin.wait_until(hangups=1)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_by_default(host, origin, make_loader):
    with pytest.raises(MediaError, match="not a public address"):
        await make_loader().read(named(origin.serve(b"x"), host))
    assert origin.requests == []


async def test_redirect_to_an_unlisted_host_is_not_even_looked_up(origin, listed, lookups):
    with pytest.raises(MediaError, match=r"c\.test is not in allowed_media_domains"):
        await listed().read(origin.redirect(named(origin.serve(b"x"), "c.test")))
    assert (len(origin.requests), lookups) == (1, [])


async def test_redirect_cannot_lead_to_a_file(origin, listed, tmp_path):
    (tmp_path / "a").write_bytes(b"x")
    loader = listed(allowed_local_media_path=str(tmp_path))
    with pytest.raises(MediaError, match="redirect is not a valid"):
        await loader.read(origin.redirect((tmp_path / "a").as_uri()))


async def test_redirects_are_followed_up_to_the_limit(origin, listed):
    url = origin.serve(b"end")
    for status in (301, 302, 303, 307, 308):
        url = origin.redirect(url.rpartition("/")[2], status=status)
    assert await listed().read(url) == b"end"
    for too_far in (origin.redirect(url), origin.redirect("/loop", path="/loop")):
        with pytest.raises(MediaError, match="redirects more than 5 times"):
            await listed().read(too_far)


async def test_connects_to_the_vetted_address_under_the_hosts_name(origin, listed, lookups):
    assert await listed().read(named(origin.serve(b"x"), "a.test")) == b"x"
    assert lookups == ["a.test"]
    assert origin.requests[0][1]["Host"] == f"a.test:{origin.port}"


async def test_credentials_and_cookies_do_not_follow_a_redirect(origin, listed, lookups):
    headers = {"Location": named(origin.serve(b"x"), "b.test"), "Set-Cookie": "a=b"}
    await listed().read(named(origin.serve(b"", status=302, headers=headers), "me:pw@a.test"))
    sent = [(headers["Authorization"], headers["Cookie"]) for _, headers in origin.requests]
    assert sent == [("Basic bWU6cHc=", None), (None, None)]


async def test_certificate_is_checked_for_each_host(
    tls_origin, certificate, listed, lookups, monkeypatch
):
    url = tls_origin.serve(b"x")
    with pytest.raises(MediaError, match="certificate"):
        await listed().read(named(url, "a.test"))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    loader = listed()
    assert await loader.read(named(url, "a.test")) == b"x"
    with pytest.raises(MediaError, match="certificate"):
        await loader.read(named(url, "b.test"))


async def test_certificates_are_loaded_once_and_off_the_loop(origin, listed, monkeypatch):
    threads, load = [], ssl.SSLContext.load_verify_locations

    def record(*args):
        threads.append(threading.current_thread().name)
        load(*args)

    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", record)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    loader = listed()
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(loader.read, origin.serve(b"x"))
    assert threads == ["io_0"]


async def test_failures_name_their_cause(origin, listed, make_loader, lookups):
    loader = listed()
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        for url, cause in [
            (origin.url("/missing"), "HTTP 404 Not Found"),
            (origin.serve(b"", status=599), "HTTP 599"),
            (origin.serve(b"", status=302), "HTTP 302"),
            (origin.serve(b"abc", headers={"Content-Length": 9}), "cut short"),
            (origin.serve(b"abc", headers={"Content-Length": "x"}), "not HTTP"),
            (origin.route(lambda handler: handler.wfile.write(b"hello\r\n\r\n")), "not HTTP"),
            (origin.serve(b"abc", headers={"Content-Encoding": "gzip"}), "damaged"),
            (origin.serve(b"abc", headers={"Content-Encoding": "gzip, gzip"}), "more than once"),
            (f"http://127.0.0.1:{unlistening.getsockname()[1]}/", "connection failed"),
            ("http://", "not a valid"),
            ("http://127.0.0.1:99999/", "not a valid"),
            ("http://[::1/", "not a valid"),
            (origin.url("/\ud800"), "not a valid"),
            (origin.url("/" + "a" * 70000), "longer than"),
        ]:
            with pytest.raises(MediaError, match=cause):
                await loader.read(url)
    with pytest.raises(MediaError, match=r"cannot find the host a\.invalid"):
        await make_loader().read("http://a.invalid/")


def answer(status, body=b"", length=None, header="X: y"):
    head = f"HTTP/1.1 {status} X\r\nContent-Length: {length or len(body)}\r\n{header}\r\n\r\n"
    return lambda handler: handler.wfile.write(head.encode() + body)


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.connection.close()
    handler.rfile.close()


def in_turn(origin, *replies):
    rest = iter(replies)
    return origin.route(lambda handler: next(rest)(handler))


async def test_transient_failures_are_retried_and_charged_once(origin, listed):
    loader = listed()
    body = bytes(range(256)) * 1024
    cut_short = answer(200, body[:200_000], length=len(body))
    for failures in [
        (answer(500), answer(408), answer(429, header="Retry-After: soon")),
        (reset, lambda handler: None, answer(503, header="Retry-After: 0")),
        (cut_short, cut_short),
    ]:
        charges = []
        url = in_turn(origin, *failures, answer(200, body))
        assert await loader.read(url, charges.append) == body
        assert sum(charges) == len(body)


@pytest.mark.parametrize(
    ("reply", "attempts", "cause"),
    [
        (answer(502), 4, r"HTTP 502 Bad Gateway \(the last of 4 attempts\)"),
        (answer(404), 1, "HTTP 404 Not Found$"),
        (answer(200, b"abc", header="Content-Encoding: gzip"), 1, "damaged$"),
        (answer(429, header="Retry-After: 60"), 1, "HTTP 429 Too Many Requests$"),
        (answer(503, header="Retry-After: Fri, 01 Jan 2100 00:00:00 GMT"), 1, "HTTP 503"),
    ],
)
async def test_retries_end_when_they_cannot_help(reply, attempts, cause, origin, listed):
    with pytest.raises(MediaError, match=cause):
        await listed().read(origin.route(reply))
    assert len(origin.requests) == attempts


async def test_a_refused_connection_is_retried_with_a_new_lookup(listed, lookups):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(MediaError, match="connection failed"):
            await listed().read(f"http://a.test:{unlistening.getsockname()[1]}/")
    assert lookups == ["a.test"] * 4


async def test_the_address_policy_is_checked_on_a_retry(origin, make_loader, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr("media._sources.addresses.is_public", lambda address: next(verdicts))
    with pytest.raises(MediaError, match="not a public address"):
        await make_loader().read(origin.serve(b"", status=503))
    assert len(origin.requests) == 1


async def test_a_download_that_waits_to_retry_holds_no_slot(origin, listed):
    loader = listed(max_downloads=1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(loader.read, origin.route(answer(503, header="Retry-After: 20")))
        await origin.wait_until(requests=1)
        assert await loader.read(origin.serve(b"x")) == b"x"
        assert len(origin.requests) == 2
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("fault", ["hang", "drip"])
async def test_deadline_covers_the_whole_fetch(fault, origin, listed):
    with pytest.raises(MediaError, match=r"timed out after 0\.2 s"):
        await listed(fetch_timeout=0.2).read(getattr(origin, fault)())


async def test_stated_length_over_the_limit_is_refused_before_the_body(origin, listed):
    with pytest.raises(MediaTooLarge):
        await listed().read(origin.serve(b"", headers={"Content-Length": 2**40}))


async def test_unstated_length_is_capped_while_streaming(origin, listed):
    loader = listed(max_media_bytes=3)
    assert await loader.read(origin.serve(b"abc", headers={"Content-Length": None})) == b"abc"
    with pytest.raises(MediaTooLarge):
        await loader.read(origin.drip())


async def test_limit_applies_after_decompression_without_inflating_it_all(origin, listed):
    loader, headers = listed(max_media_bytes=2**20), {"Content-Encoding": "gzip"}
    assert await loader.read(origin.serve(gzip.compress(b"abc"), headers=headers)) == b"abc"
    url = origin.serve(gzip.compress(bytes(2**24)) * 16, headers=headers)
    tracemalloc.start()
    try:
        with pytest.raises(MediaTooLarge):
            await loader.read(url)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


async def test_hung_downloads_are_limited_and_starve_nothing_else(origin, listed, tmp_path):
    loader, url = listed(max_downloads=4), origin.hang()
    (tmp_path / "a").write_bytes(b"file")
    async with anyio.create_task_group() as tasks:
        for _ in range(12):
            tasks.start_soon(loader.read, url)
        await origin.wait_until(requests=4)
        assert await loader.read(tmp_path / "a") == b"file"
        assert await loader.read(data_uri(b"uri")) == b"uri"
        assert len(origin.requests) == 4
        tasks.cancel_scope.cancel()
    await origin.wait_until(hangups=4)


async def test_storm_of_cancels_closes_every_socket_and_frees_every_slot(origin, listed):
    loader, urls = listed(max_downloads=8), [origin.hang(), origin.drip()] * 4
    for wave in range(1, 6):
        async with anyio.create_task_group() as tasks:
            for url in urls:
                tasks.start_soon(loader.read, url)
            await origin.wait_until(requests=8 * wave)
            tasks.cancel_scope.cancel()
    await origin.wait_until(hangups=40)
    assert await loader.read(origin.serve(b"x")) == b"x"
