"""Starts a server on loopback. Importing this points E2B's SDKs at it, with nothing but a domain and a key."""

import contextlib
import os
import secrets
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
from certificates import write_certificates
from e2b import Sandbox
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


@contextlib.contextmanager
def serving(folder, policy, *options):
    """Runs the server, and on each port of SITES a web server of `folder`."""
    (folder / "policy.toml").write_text(policy)
    write_certificates(folder, HOST)
    ca = str(folder / "ca.pem")
    os.environ.update(SSL_CERT_FILE=ca, NODE_EXTRA_CA_CERTS=ca)
    tls = f"--tls-cert={folder}/cert.pem", f"--tls-key={folder}/key.pem"
    (folder / "options").write_text("\n".join([f"--domain={DOMAIN}", *tls, *options]))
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
        )
        for info in Sandbox.list().next_items():
            Sandbox.kill(info.sandbox_id)
    finally:
        process.stdin.close()
        try:
            process.wait(TIMEOUT)
        finally:
            process.kill()


def add_log(item, report):
    """Shows a failed test's reader what the server last said."""
    if report.failed and (server := getattr(item, "funcargs", {}).get("server")):
        lines = server.log.read_text().splitlines()[-8:]
        report.sections.append(("the end of the server's log", "\n".join(lines)))
