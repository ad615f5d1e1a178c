import pytest
from e2b import ALL_TRAFFIC, CommandExitException


def reached(box, server):
    """Which of the server's three sites answer in the sandbox."""
    sites = " ".join([*server.allowed, server.barred])
    script = f'for s in {sites}; do [ "$(curl -s "http://$s")" = hello ] && echo $s; done; true'
    return box.commands.run(script).stdout.split()


def test_open_internet_is_narrowed_to_the_operators_policy(server, box):
    assert reached(box, server) == server.allowed


def test_rules_narrow_the_policy_further_and_can_change(server, create):
    box = create(allow_internet_access=False)
    assert reached(box, server) == []
    name = server.allowed[0].rpartition(":")[0]
    box.update_network({"allow_out": [name], "deny_out": [ALL_TRAFFIC]})
    assert reached(box, server) == server.allowed
    assert box.get_info().network["allow_out"] == [name]
    box.update_network({"allow_out": ["other.test"], "deny_out": [ALL_TRAFFIC]})
    assert reached(box, server) == []


def test_a_failed_command_tells_what_was_denied_and_keeps_its_streams(server, box):
    def error(script):
        with pytest.raises(CommandExitException) as raised:
            box.commands.run(f"printf out; printf err >&2; {script}; exit 7")
        assert (raised.value.stdout, raised.value.stderr) == ("out", "err")
        return raised.value.error

    fetch = f"curl -s http://{server.barred}"
    for _ in range(2):
        denial = f"denied {server.barred}: no rule allows it"
        assert error(fetch) == f"exit status 7\n{denial}"
    assert error("true") == "exit status 7"
    assert not box.commands.run(f"{fetch}; true").error
