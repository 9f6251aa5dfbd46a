"""Downloading a URL, which runs on the event loop.

Importing this module is slow, so the loader imports it on a worker thread.
"""

import io
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from http import HTTPStatus
from ipaddress import ip_address
from itertools import count

import anyio
import anyio.lowlevel
import httpx2
import pybase64

from media._errors import MediaError
from media._policy import Policy, check_bytes
from media._sources import retries
from media._sources.addresses import check_addresses, check_host
from media._sources.retries import PeakCharge, TransientError

_MAX_HOST_LENGTH = 254
_SECONDS_BEFORE_NEXT_ADDRESS = 3.0
_BROKEN_CONNECTION = (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError)


class Downloader:
    """An HTTP client on the event loop, where a silent server holds a socket but no thread."""

    def __init__(self, policy: Policy) -> None:
        """Load the trusted certificates, which blocks."""
        self._policy = policy
        self._tls = httpx2.create_ssl_context()
        self._slots = anyio.Semaphore(policy.max_downloads)

    async def fetch(self, source: str, charge: Callable[[int], None]) -> bytes:
        """Return the body at `source`, following redirects, within the policy's deadline.

        After a transient failure it starts again from `source`, so every host is checked anew.
        It holds no download slot while it waits to do so.
        """
        url = _parse(source)
        peak_charge = PeakCharge(charge)
        earlier_failure = ""
        # The client's own timeouts apply to each read, and would let a dripping server go on.
        with anyio.move_on_after(self._policy.fetch_timeout) as scope:
            for attempt in count():
                cause = "the server was busy with other downloads"
                try:
                    async with self._slots:
                        cause = "the host was too slow"
                        return await self._follow_redirects(url, peak_charge)
                except TransientError as error:
                    earlier_failure = f"; before that, {error}"
                    delay = _delay_or_give_up(error, attempt, scope.deadline)
                await anyio.sleep(delay)
        raise MediaError(
            f"the download timed out after {self._policy.fetch_timeout:g} s (fetch_timeout): "
            f"{cause}{earlier_failure}"
        )

    async def _follow_redirects(self, url: httpx2.URL, peak_charge: PeakCharge) -> bytes:
        """Make one attempt at the download. Raise TransientError if another might succeed."""
        for _ in range(self._policy.max_redirects + 1):
            try:
                async with self._get(url) as response:
                    if not response.has_redirect_location:
                        return await self._read_body(response, peak_charge)
                    url = _parse(response.headers["location"], base=url)
            except (httpx2.RequestError, ssl.SSLError) as error:
                message = f"cannot download from {_host(url)}: {_describe_failure(error)}"
                if isinstance(error, _BROKEN_CONNECTION) and not _is_bad_certificate(error):
                    raise TransientError(message) from error
                raise MediaError(message) from error
        raise MediaError(
            f"the URL redirects more than {self._policy.max_redirects} times (max_redirects)"
        )

    @asynccontextmanager
    async def _get(self, url: httpx2.URL) -> AsyncIterator[httpx2.Response]:
        """Check the host and its addresses, send a GET, and yield the unread response."""
        host = _host(url)
        check_host(host, self._policy)
        addresses = await _resolve(host)
        check_addresses(host, addresses, self._policy)
        # A bare transport reads no proxy settings and keeps no cookies. Each request has its own:
        # a connection pooled by address would skip the certificate check for the next host.
        transport = httpx2.AsyncHTTPTransport(verify=self._tls, trust_env=False)
        try:
            yield await _send(transport, url, addresses)
        finally:
            with anyio.CancelScope(shield=True):
                await transport.aclose()

    async def _read_body(self, response: httpx2.Response, peak_charge: PeakCharge) -> bytes:
        """Return the body of a successful response, checking and charging its size as it grows."""
        if not response.is_success:
            message = f"the URL answered HTTP {_describe_status(response.status_code)}"
            if retries.is_transient(response.status_code):
                seconds = retries.retry_after(response.headers.get("retry-after", ""))
                raise TransientError(message, seconds)
            raise MediaError(message)
        if len(response.headers.get_list("content-encoding", split_commas=True)) > 1:
            # An inner layer could inflate for a long time without giving us a chunk to count.
            raise MediaError("the download is compressed more than once")
        if "content-length" in response.headers and "transfer-encoding" not in response.headers:
            check_bytes(int(response.headers["content-length"]), "download", self._policy)
        with io.BytesIO() as body:
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    size = body.tell() + len(chunk)
                    check_bytes(size, "download", self._policy)
                    peak_charge.cover(size)
                    body.write(chunk)
                    await anyio.lowlevel.checkpoint()  # One read can inflate to many chunks.
            return body.getvalue()


def _delay_or_give_up(error: TransientError, attempt: int, deadline: float) -> float:
    """Return the seconds until the next attempt, or raise the failure if there can be none."""
    if attempt < len(retries.BACKOFF):
        delay = error.delay(attempt)
        if anyio.current_time() + delay < deadline:
            return delay
    if attempt == 0:
        raise MediaError(str(error)) from error
    raise MediaError(f"{error} (the last of {attempt + 1} attempts)") from error


def _parse(text: str, base: httpx2.URL | None = None) -> httpx2.URL:
    """Parse the caller's http(s) URL, or the target of a redirect from `base`."""
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text.strip()) if base is None else base.join(text)
        host_is_valid = 0 < len(_host(url)) <= _MAX_HOST_LENGTH
        port_is_valid = url.port is None or 0 < url.port < 2**16
        if host_is_valid and port_is_valid and url.host and url.scheme in ("http", "https"):
            return url
    what = "URL" if base is None else "redirect"
    raise MediaError(f"the {what} is not a valid http(s) URL")


def _host(url: httpx2.URL) -> str:
    return url.raw_host.decode("ascii")


async def _resolve(host: str) -> list[str]:
    """Return the distinct IP addresses of `host`, in the resolver's order."""
    with suppress(ValueError):
        return [str(ip_address(host))]
    try:
        # This uses the loop's resolver threads, as a hung query must not hold up file reads.
        records = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
            raise TransientError(f"cannot find the host {host}") from None
        raise MediaError(f"cannot find the host {host}") from None
    addresses = [str(socket_address[0]) for *_, socket_address in records]
    return list(dict.fromkeys(addresses))


async def _send(
    transport: httpx2.AsyncHTTPTransport, url: httpx2.URL, addresses: list[str]
) -> httpx2.Response:
    """Send a GET for `url` to the first of `addresses` that accepts a connection."""
    headers = {
        "Host": url.netloc.decode("ascii"),
        "User-Agent": "foveal",
        "Accept": "*/*",
        "Accept-Encoding": "identity",
    }
    if url.userinfo:
        credentials = f"{url.username}:{url.password}".encode()
        headers["Authorization"] = f"Basic {pybase64.b64encode_as_string(credentials)}"

    async def send_to(address: str, connect_timeout: float | None) -> httpx2.Response:
        # The URL names the vetted address, so a second DNS answer cannot lead anywhere else.
        extensions = {"sni_hostname": _host(url), "timeout": {"connect": connect_timeout}}
        target = url.copy_with(host=address)
        request = httpx2.Request("GET", target, headers=headers, extensions=extensions)
        return await transport.handle_async_request(request)

    for address in addresses[:-1]:
        with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
            return await send_to(address, _SECONDS_BEFORE_NEXT_ADDRESS)
    return await send_to(addresses[-1], None)


def _describe_status(code: int) -> str:
    """Return the code with its standard phrase, so that no text of the server's is relayed."""
    with suppress(ValueError):
        return f"{code} {HTTPStatus(code).phrase}"
    return str(code)


def _is_bad_certificate(error: BaseException) -> bool:
    """Say whether `error`, or any error that led to it, is a failed check of a certificate."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def _describe_failure(error: BaseException) -> str:
    if _is_bad_certificate(error):
        return "its TLS certificate could not be verified"
    if isinstance(error, httpx2.ConnectError):
        return "the connection failed"
    if isinstance(error, httpx2.DecodingError):
        return "the compressed reply is damaged"
    return "the reply was cut short or is not HTTP"
