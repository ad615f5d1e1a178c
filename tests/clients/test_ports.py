"""Host names, guests' ports and signed URLs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import e2b
import httpx
import pytest
from e2b import Sandbox
from host import TIMEOUT, until

PROGRAM = Path(__file__).with_name("guest_server.py").read_text()
TRAFFIC_TOKEN = "E2B-Traffic-Access-Token"


@pytest.fixture(scope="module")
def http(server):
    """It reuses no connection, since the server soon closes one that was only refused."""
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(timeout=TIMEOUT, limits=limits) as client:
        yield client


def url(box, path="/", port=8000):
    return f"https://{box.get_host(port)}{path}"


def access(box):
    return {"X-Access-Token": box.connection_config.sandbox_headers["X-Access-Token"]}


def traffic(box):
    return {TRAFFIC_TOKEN: box.traffic_access_token}


def by_headers(box, port=8000):
    return {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": str(port)}


def listen(http, box, port=8000, files=""):
    box.files.write("server.py", PROGRAM)
    box.commands.run(f"python3 -S server.py {port} {files}", background=True, timeout=0)
    until(lambda: http.get(url(box, port=port), headers=traffic(box)).is_success)


@pytest.fixture(scope="module")
def public(http):
    with Sandbox.create(timeout=3600) as box:
        listen(http, box)
        yield box


@pytest.fixture(scope="module")
def private(server):
    """Nothing listens in it."""
    with Sandbox.create(timeout=3600, network={"allow_public_traffic": False}) as box:
        yield box


@contextmanager
def websocket(http, address):
    """A function that sends a short message and returns the answer, and the stream below it."""
    headers = {
        "Connection": "keep-alive, Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
        "Sec-WebSocket-Version": "13",
    }
    with http.stream("GET", address, headers=headers) as reply:
        assert (reply.status_code, reply.headers["Upgrade"]) == (101, "websocket")
        stream = reply.extensions["network_stream"]

        def ask(message):
            stream.write(bytes([0x81, 0x80 | len(message), 0, 0, 0, 0]) + message)
            return stream.read(200, TIMEOUT)[2:]

        yield ask, stream


def test_get_host_reaches_a_server_on_the_guests_loopback(server, http, public):
    host = f"8000-{public.sandbox_id}.{server.domain}"
    assert public.get_host(8000) == host
    seen = http.put(url(public, "/a%20b?c=d"), content="body").text
    assert seen.startswith("PUT /a%20b?c=d HTTP/1.1\r\n") and seen.endswith(
        "\r\n\r\nbody"
    )
    assert {f"Host: {host}", "X-Forwarded-Proto: https"} < set(seen.splitlines())
    page = http.get(url(public, "/page"))
    assert page.headers.get_list("Set-Cookie") == ["a=1", "b=2"]
    assert "Content-Security-Policy" not in page.headers
    http.cookies.clear()
    closed = http.get(url(public, port=8001))
    assert (closed.status_code, "port 8001 is not open" in closed.text) == (502, True)
    with websocket(http, url(public, "/socket")) as (ask, _):
        assert [ask(b"one"), ask(b"two")] == [b"one", b"two"]


def test_a_guest_sees_no_key_or_token_and_its_name_opens_no_api(server, http, public):
    secrets = [server.key, *access(public).values(), public.traffic_access_token]
    headers = access(public) | traffic(public) | by_headers(public, 49983)
    headers |= {"X-API-Key": server.key, "Authorization": f"Bearer {server.key}"}
    headers |= {f"Other-{n}": f"a={secret}; b" for n, secret in enumerate(secrets)}
    for path in "/sandboxes", "/files?path=/etc/passwd", "/metrics", "/health":
        seen = http.get(url(public, path), headers=headers | {"Kept": "yes"}).text
        assert seen.startswith(f"GET {path} ") and "Kept: yes" in seen
        assert not [word for word in [*secrets, "E2b-", "X-Api"] if word in seen]
    own = {"Authorization": "Bearer the-applications-own"}
    assert "the-applications-own" in http.get(url(public), headers=own).text
    for host in public.get_host(49983), f"sandbox.{server.domain}":
        reply = http.get(f"https://{host}/sandboxes", headers={"X-API-Key": server.key})
        assert reply.status_code == 401


def test_a_guests_page_shares_no_origin_with_the_api(server, http, public):
    refused = http.get(f"{server.url}/page", headers=by_headers(public))
    assert (refused.status_code, public.get_host(8000) in refused.text) == (421, True)
    for base in f"https://sandbox.{server.domain}", server.address_url:
        page = http.get(f"{base}/page", headers=by_headers(public))
        assert (page.text, page.headers["Cache-Control"]) == ("page", "no-store")
        assert page.headers["Content-Security-Policy"].startswith("sandbox;")
        assert "Set-Cookie" not in page.headers


def test_one_sandboxs_token_or_name_opens_nothing_of_anothers(
    server, http, public, private
):
    def status(port, path, headers):
        shared = f"https://sandbox.{server.domain}{path}"
        replies = [
            http.get(url(private, path, port), headers=headers),
            http.get(url(private, path, port), headers=headers | by_headers(public)),
            http.get(shared, headers=headers | by_headers(private, port)),
        ]
        (status,) = {reply.status_code for reply in replies}
        return status

    others = access(public) | traffic(public) | {"X-API-Key": server.key}
    for headers in {}, others:
        assert status(8000, "/", headers) == 403
        assert status(49999, "/contexts", headers) == 401
        assert status(49983, "/files?path=/etc/passwd", headers) == 401
    # Its own port is closed, and the other's is open.
    assert status(8000, "/", traffic(private)) == 502
    assert status(49983, "/files?path=/etc/passwd", access(private)) == 200
    as_access = {"X-Access-Token": private.traffic_access_token} | traffic(private)
    assert status(49983, "/files?path=/etc/passwd", as_access) == 401
    for port in 49983, 49999:
        assert http.get(url(public, "/health", port)).status_code == 401

    def moved(signed):
        return signed.replace(public.sandbox_id, private.sandbox_id)

    assert http.get(moved(public.download_url("/etc/passwd"))).status_code == 401
    upload = http.post(moved(public.upload_url("new")), files={"file": b"text"})
    assert (upload.status_code, private.files.exists("new")) == (401, False)


def test_a_signed_url_opens_one_file_for_one_operation(http, private):
    path, page = "größe & 100%.html", b"<script>1</script>"
    up = private.upload_url(path, use_signature_expiration=600)
    down = private.download_url(path)
    files = [("file", ("a", page)), ("file", ("/tmp/second", b""))]
    as_root = {"auth": ("root", "")}
    assert http.post(up, files=files[:1], **as_root).status_code == 200
    assert private.files.get_info(path).owner == "user"
    reply = http.get(down)
    assert reply.content == page
    assert reply.headers["Content-Disposition"].startswith("attachment; filename*=")
    assert reply.headers["Content-Security-Policy"].startswith("sandbox;")
    assert reply.headers["Access-Control-Allow-Origin"] == "*"

    assert http.post(up, files=files).status_code == 403
    assert not private.files.exists("/tmp/second")
    for refused in (
        http.get(up),
        http.post(down, files=files[:1]),
        http.get(down + "&username=root"),
        http.get(down.replace("path=", "path=x")),
        http.post(up.partition("&signature_expiration")[0], files=files[:1]),
    ):
        assert refused.status_code == 401, refused.url
    expired = http.get(private.download_url(path, use_signature_expiration=-5))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


@pytest.mark.slow
def test_the_deprecated_settings_still_work_and_their_urls_are_signed(server, http):
    urls = {"api_url": server.address_url, "sandbox_url": server.address_url}
    with Sandbox.create(**urls) as one, Sandbox.create(**urls) as other:
        for box in one, other:
            upload = http.post(box.upload_url("id"), files={"file": box.sandbox_id})
            assert upload.is_success and box.sandbox_id not in str(upload.url)
        for box in one, other:
            assert box.commands.run("cat id").stdout == box.sandbox_id
            assert http.get(box.download_url("id")).text == box.sandbox_id


@pytest.mark.slow
def test_bodies_stream_both_ways_and_requests_run_side_by_side(http, public):
    data = os.urandom(3 << 20)
    for content in data, iter([data[:1000], data[1000:]]):
        assert http.post(url(public), content=content).content.endswith(data)
    head = http.head(url(public, "/page"))
    assert (head.headers["Content-Length"], head.content) == ("4", b"")
    http.cookies.clear()
    with ThreadPoolExecutor(20) as pool:
        seen = pool.map(lambda n: http.get(url(public, f"/{n}")).text, range(60))
        assert [text.split()[1] for text in seen] == [f"/{n}" for n in range(60)]


@pytest.mark.slow
def test_a_quiet_stream_or_websocket_outlasts_the_time_for_strangers(http, public):
    with (
        httpx.Client(timeout=TIMEOUT) as stranger,
        stranger.stream("GET", url(public, "/stream")) as reply,
        websocket(stranger, url(public, "/socket")) as (ask, _),
    ):
        lines = reply.iter_lines()
        assert next(lines) == "first"
        time.sleep(13)
        http.get(url(public, "/release"))
        assert (list(lines), ask(b"late")) == (["second"], b"late")


@pytest.mark.slow
def test_a_guests_bad_reply_harms_only_its_own_request(http, public):
    for path, words in [
        ("/long", "over 64 KiB"),
        ("/garbage", "no HTTP reply"),
        ("/switch", "unasked"),
    ]:
        reply = http.get(url(public, path))
        assert (reply.status_code, words in reply.text) == (502, True), reply.text
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(url(public, "/cut"))
    with httpx.Client(timeout=TIMEOUT) as reusing:
        assert reusing.get(url(public, "/twice")).text == "a"
        assert reusing.get(url(public, "/next")).text.startswith("GET /next ")
    assert http.post(url(public, "/refuse"), content=b"a" * 20_000).text == "no"
    h2c = {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert "h2c" not in http.get(url(public), headers=h2c).text


@pytest.mark.slow
def test_a_sandbox_gets_a_quarter_of_the_connections(http, public, private):
    unlimited = httpx.Limits(max_connections=None)
    with httpx.Client(timeout=TIMEOUT, limits=unlimited) as crowd, ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(websocket(crowd, url(public, "/socket")))
        assert http.get(url(public)).status_code == 429
        assert http.get(url(private), headers=traffic(private)).status_code == 502
        assert public.commands.run("echo alive").stdout == "alive\n"
    until(lambda: http.get(url(public)).is_success)


@pytest.mark.slow
def test_the_host_is_masked_and_a_port_may_speak_tls(server, http):
    network = {"mask_request_host": "app.test:${PORT}", "https_ports": [8443, 8000]}
    with Sandbox.create(network=network) as box:
        for name in "cert.pem", "key.pem":
            box.files.write(name, server.log.with_name(name).read_text())
        listen(http, box, 8443, "cert.pem key.pem")
        listen(http, box, 8001)
        for port in 8443, 8001:
            seen = http.get(url(box, port=port)).text.splitlines()
            assert f"Host: app.test:{port}" in seen
            assert f"X-Forwarded-Host: {box.get_host(port)}" in seen
        with websocket(http, url(box, "/socket", 8443)) as (ask, _):
            assert ask(b"secure") == b"secure"
        box.update_network({"allow_internet_access": False})
        assert network.items() < box.get_info().network.items()


@pytest.mark.slow
def test_traffic_with_the_token_wakes_a_sandbox_and_a_fork_has_its_own(http):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    network = {"allow_public_traffic": False}
    with Sandbox.create(lifecycle=lifecycle, network=network) as box:
        listen(http, box)
        for wake in (
            lambda: http.get(url(box), headers=traffic(box)),
            lambda: http.get(box.download_url("server.py")),
        ):
            box.pause()
            assert http.get(url(box)).status_code == 403
            assert box.get_info().state == e2b.SandboxState.PAUSED
            assert wake().status_code == 200
        assert traffic(Sandbox.connect(box.sandbox_id)) == traffic(box)
        (fork,) = box.fork()
        with fork:
            assert box.sandbox_id[:10] not in fork.get_host(8000)
            assert http.get(url(fork), headers=traffic(box)).status_code == 403
            assert http.get(url(fork), headers=traffic(fork)).status_code == 200


@pytest.mark.slow
def test_a_pause_or_a_kill_ends_connections_and_closes_the_ports(http):
    with Sandbox.create() as box:
        listen(http, box)
        for end in box.pause, box.kill:
            box.connect()
            with websocket(http, url(box, "/socket")) as (_, stream):
                end()
                assert stream.read(1, TIMEOUT) == b""
            gone = http.get(url(box))
            assert gone.status_code == 502
            assert gone.json()["message"] == "The sandbox was not found"


@pytest.mark.slow
def test_an_update_of_the_network_closes_public_ports_for_good(server, http):
    with Sandbox.create() as box:

        def update(is_public):
            route = f"{server.url}/sandboxes/{box.sandbox_id}/network"
            body = {"allowPublicTraffic": is_public}
            return http.put(route, json=body, headers={"X-API-Key": server.key})

        assert http.get(url(box)).status_code == 502
        assert [update(False).status_code, update(True).status_code] == [204, 501]
        assert http.get(url(box)).status_code == 403
