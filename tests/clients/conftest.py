"""One server for all of the SDKs' tests, and sandboxes from it."""

import os
import secrets
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from blocking import Blocking
from certificates import write_certificates
from e2b import AsyncSandbox, Sandbox
from host import TIMEOUT, free_ports, listening, until

# No setting of the developer's may lead a client anywhere but to the test's server.
for name in list(os.environ):
    if name.startswith(("E2B_", "OTEL_")) or name.lower().endswith("_proxy"):
        del os.environ[name]
PORT, *SITES = free_ports(4)
HOST = "cinderbox.localhost"
DOMAIN = f"{HOST}:{PORT}"
URL = f"https://api.{DOMAIN}"
KEY = "e2b_" + secrets.token_hex(20)
os.environ.update(
    E2B_DOMAIN=DOMAIN,
    E2B_API_KEY=KEY,
    OTEL_SDK_DISABLED="true",
    DO_NOT_TRACK="1",
)


def resolve(host, *rest, system=socket.getaddrinfo, **options):
    """The wildcard DNS record, for httpx. The SDK's own resolver knows `*.localhost`."""
    is_ours = isinstance(host, str) and host.endswith(f".{HOST}")
    return system("127.0.0.1" if is_ours else host, *rest, **options)


socket.getaddrinfo = resolve


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Its policy allows two of three web servers. Each answers `hello`."""
    folder = tmp_path_factory.mktemp("server")
    first, second, barred = (f"host.cinderbox.internal:{port}" for port in SITES)
    (folder / "policy.toml").write_text(
        f'allow = ["{first}", "{second}"]\nsudo = true\n'
    )
    (folder / "index.html").write_text("hello")
    write_certificates(folder, HOST)
    ca = str(folder / "ca.pem")
    os.environ.update(SSL_CERT_FILE=ca, NODE_EXTRA_CA_CERTS=ca)
    (folder / "options").write_text(
        f"--domain={DOMAIN}\n--tls-cert={folder}/cert.pem\n--tls-key={folder}/key.pem\n"
    )
    launcher, address = listening(PORT)
    script = Path(__file__).with_name("serve")
    command = [*launcher, "env", f"CINDERBOX_API_KEY={KEY}", script, address, folder]
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command + [str(port) for port in SITES],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
        )

    def is_up():
        assert process.poll() is None, log.read_text()
        try:
            return httpx.get(f"{URL}/health", timeout=1).is_success
        except httpx.TransportError:
            return False

    try:
        until(is_up, TIMEOUT)
        # The first sandbox may have to wait for its template.
        Sandbox.create(request_timeout=TIMEOUT).kill()
        yield SimpleNamespace(
            url=URL,
            address_url=f"https://127.0.0.1:{PORT}",
            domain=DOMAIN,
            key=KEY,
            log=log,
            allowed=[first, second],
            barred=barred,
        )
        for info in Sandbox.list().next_items():
            Sandbox.kill(info.sandbox_id)
    finally:
        process.stdin.close()
        try:
            process.wait(TIMEOUT)
        finally:
            process.kill()


@pytest.fixture(scope="session", params=["blocking", "async"])
def sdk(server, request):
    """The class `Sandbox`, or `AsyncSandbox` in its shape."""
    return Blocking(AsyncSandbox) if request.param == "async" else Sandbox


@pytest.fixture(scope="session")
def box(sdk):
    """A sandbox that tests share, since each takes the emulated host a second."""
    sandbox = sdk.create(timeout=3600, envs={"FROM_CREATE": "1", "BOTH": "create"})
    yield sandbox
    sandbox.kill()


@pytest.fixture
def create(sdk):
    """Creates sandboxes that end with the test."""
    made = []

    def create(*args, **options):
        made.append(sdk.create(*args, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def folder(box):
    path = f"/home/user/{secrets.token_hex(4)}"
    assert box.files.make_dir(path)
    return path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (server := getattr(item, "funcargs", {}).get("server")):
        lines = server.log.read_text().splitlines()[-8:]
        report.sections.append(("the end of the server's log", "\n".join(lines)))
    return report
