"""One server for all of the SDKs' tests, and sandboxes from it."""

import secrets

import pytest
from blocking import Blocking
from e2b import AsyncSandbox, Sandbox
from serving import SITES, add_log, serving
from small_image import write_small_image


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Its policy allows two of three web servers. Each answers `hello`."""
    folder = tmp_path_factory.mktemp("server")
    first, second, barred = (f"host.cinderbox.internal:{port}" for port in SITES)
    (folder / "index.html").write_text("hello")
    write_small_image(folder / "images/small")
    policy = f'allow = ["{first}", "{second}"]\nsudo = true\n'
    with serving(folder, policy) as server:
        server.allowed, server.barred = [first, second], barred
        yield server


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
    add_log(item, report)
    return report
