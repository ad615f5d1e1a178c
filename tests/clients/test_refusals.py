import e2b
import httpx
import pytest
from e2b import Sandbox, Secret, Volume

NOT_SUPPORTED = "not supported"


def test_a_wrong_key_opens_no_control_route(sdk, box):
    wrong = {"api_key": "e2b_" + "0" * 40}
    with pytest.raises(e2b.AuthenticationException):
        sdk.create(**wrong)
    with pytest.raises(e2b.AuthenticationException):
        sdk.list(**wrong).next_items()
    for call in sdk.connect, sdk.get_info, sdk.pause, sdk.fork, sdk.kill:
        with pytest.raises(e2b.AuthenticationException):
            call(box.sandbox_id, **wrong)
    assert box.is_running()


def test_a_token_opens_only_its_own_sandbox(server):
    with Sandbox.create() as one, Sandbox.create() as other:
        own, others = (it.connection_config.sandbox_headers for it in (one, other))

        def statuses(headers):
            with httpx.Client(base_url=server.url, headers=headers, timeout=60) as http:
                return {
                    http.get("/files", params={"path": "/etc/passwd"}).status_code,
                    http.post("/process.Process/List", json={}).status_code,
                }

        assert statuses(own) == {200}
        assert statuses(own | {"X-Access-Token": others["X-Access-Token"]}) == {401}
        assert statuses(own | {"X-Access-Token": server.key}) == {401}
        assert statuses({"E2b-Sandbox-Id": one.sandbox_id}) == {401}
        with pytest.raises(e2b.AuthenticationException):
            one.get_info(api_key=own["X-Access-Token"])


@pytest.mark.parametrize("template", ["no-such-template", "localhost/none:1", "../x"])
def test_an_unknown_template_is_refused(server, template):
    with pytest.raises(e2b.SandboxException, match="^40[04]"):
        Sandbox.create(template)


@pytest.mark.parametrize(
    "options",
    [
        {"volume_mounts": {"/data": "volume"}},
        {"mcp": {"fetch": {}}, "template": "base"},
        {"network": {"deny_out": ["127.0.0.2"]}},
        {"network": {"rules": {"localhost": [{"transform": {"headers": {"a": "b"}}}]}}},
        {"network": {"egress_proxy": {"address": "localhost:1"}}},
        {"network": {"expose_localhost_ports": False}},
    ],
    ids=["volume", "gateway", "deny", "headers", "proxy", "loopback"],
)
def test_options_that_are_not_covered_say_so(sdk, options):
    with pytest.raises(e2b.SandboxException, match=NOT_SUPPORTED):
        sdk.create(**options)


def test_services_that_are_not_covered_say_so(server):
    with pytest.raises(e2b.VolumeException, match=NOT_SUPPORTED):
        Volume.create("volume")
    with pytest.raises(e2b.SecretException, match=NOT_SUPPORTED):
        Secret.list().next_items()
