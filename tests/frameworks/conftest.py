"""One server for all of the frameworks, with their telemetry off, and the verdict on their failures."""

import os

import pytest
from e2b_code_interpreter import Sandbox
from host import TIMEOUT
from known_failures import KNOWN_FAILURES
from serving import add_log, serving

for name in list(os.environ):
    if name.startswith(("HARBOR_", "INSPECT_", "LANGCHAIN_", "LANGSMITH_")):
        del os.environ[name]
os.environ.update(
    FASTMCP_CHECK_FOR_UPDATES="off",
    HARBOR_TELEMETRY="off",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    HF_HUB_OFFLINE="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_LOCAL_AUTOROUTER_PRESETS="True",
    LITELLM_LOCAL_BLOG_POSTS="True",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_POLICY_TEMPLATES="True",
    # A .env file above the checkout could undo any of this.
    PYTHON_DOTENV_DISABLED="1",
)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Its store has the fuller image, and its policy allows no host."""
    folder = tmp_path_factory.mktemp("server")
    # Twenty clones need not fit into the host's memory, since they touch little of theirs.
    with (
        serving(folder, "", "--max-memory=64G") as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        # The frameworks keep logs and caches there.
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield server


@pytest.fixture(scope="session")
def fuller_image(server):
    """Its first sandbox boots it and loads the interpreter, which an emulated host does not within the SDK's timeout."""
    Sandbox.create(request_timeout=5 * TIMEOUT).kill()


@pytest.fixture
def interpreter(fuller_image):
    with Sandbox.create(timeout=3600, request_timeout=TIMEOUT) as sandbox:
        yield sandbox


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        missing = KNOWN_FAILURES.keys() - {item.nodeid for item in items}
        if missing:
            raise pytest.UsageError(f"known_failures.py names no test: {missing}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Only the listed failure is excused. A listed test that passes fails, as does any that is skipped."""
    report = yield
    words, reason = KNOWN_FAILURES.get(item.nodeid, (None, None))
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"skipped: {call.excinfo.value}"
    elif reason and call.when == "call":
        if report.passed:
            report.outcome = "failed"
            report.longrepr = (
                "It passes: take it out of known_failures.py and docs/frameworks.md."
            )
        elif words in call.excinfo.exconly():
            report.outcome, report.wasxfail = "skipped", reason
    add_log(item, report)
    return report
