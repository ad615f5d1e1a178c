from e2b import ALL_TRAFFIC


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
