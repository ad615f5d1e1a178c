"""Template.build. tests/e2e/template_builds.rs has what needs a server of its own."""

import hashlib
import secrets
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from blocking import Blocking
from e2b import AsyncTemplate, Sandbox, Template, wait_for_port
from host import TIMEOUT, until

slow = pytest.mark.slow


@pytest.fixture
def name(server):
    name = f"built-{secrets.token_hex(4)}"
    yield name
    Template.delete(name)


def build(template, name, **options):
    """Returns the build, and the lines of its log."""
    log = []
    info = Template.build(template, name, on_build_logs=log.append, **options)
    return info, [entry.message for entry in log]


def output(template, command):
    with Sandbox.create(template, request_timeout=TIMEOUT) as box:
        return box.commands.run(command).stdout


def uncached(log):
    """The numbers of the RUN and COPY steps that were carried out."""
    titles = [line for line in log if "] RUN " in line or "] COPY " in line]
    return [
        int(line[1:].partition("/")[0])
        for line in titles
        if not line.endswith("(cached)")
    ]


def finished(info):
    def status():
        status = Template.get_build_status(info)
        return status if status.status.value in ("ready", "error") else None

    return until(status, TIMEOUT)


@slow
def test_a_sandbox_starts_with_the_templates_files_defaults_and_running_server(
    server, name, tmp_path
):
    (tmp_path / "site/deep").mkdir(parents=True)
    (tmp_path / "site/deep/page").write_text("served\n")
    (tmp_path / "site/link").symlink_to("deep/page")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("tool", "/opt/bin/", user="root", mode=0o755)
        .set_envs(
            {"PATH": "/opt/bin:$PATH", "WORDS": 'it\'s "$(plain)" a\\b ${NONE:-c}'}
        )
        .run_cmd(
            f"sudo touch /opt/by-sudo; tool >made; curl -s {server.allowed[0]} >>made; ! curl -s {server.barred}"
        )
        .set_user("ann")
        .set_workdir("/srv/app")
        .copy("site", ".")
        .set_start_cmd("echo started; python3 -m http.server 8000", wait_for_port(8000))
    )
    _, log = build(template, name)
    assert "  | started" in log
    assert f"denied {server.barred}: no rule allows it" in log
    script = """curl -s localhost:8000/link; tool; cat /home/user/made; echo
        echo $USER $PWD "$WORDS"; stat -c %U . deep/page /opt/by-sudo /home/user/made ~/.bashrc"""
    assert output(name, script).splitlines() == [
        "served",
        "tool",
        "tool",
        "hello",
        'ann /srv/app it\'s "$(plain)" a\\b c',
        *["ann", "ann", "root", "user", "ann"],
    ]


def test_a_template_inherits_the_defaults_and_the_start_command_of_its_base(name):
    parent = Template().from_image("small").set_envs({"A": "a"}).set_workdir("/app")
    build(parent.set_start_cmd("cat file >started; sleep 1000", "pidof sleep"), name)
    child = Template().from_template(name).run_cmd("echo $A $USER $PWD >file")
    build(child, f"{name}:child")
    assert (
        output(f"{name}:child", "pidof sleep | wc -w; cat started")
        == "1\na user /app\n"
    )


@slow
def test_only_changed_and_forced_steps_run_again(name, tmp_path):
    def template(force=False):
        steps = (
            Template(file_context_path=tmp_path)
            .from_template("small")
            .copy("file", "file")
        )
        return (steps.skip_cache() if force else steps).run_cmd(
            "cat file /proc/sys/kernel/random/uuid >copy"
        )

    (tmp_path / "file").write_text("one\n")
    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(lambda _: build(template(), name)[1], range(3)))
    assert sorted(map(uncached, logs)) == [[], [], [1, 2]]
    first = output(name, "cat copy")

    _, log = build(template(), name)
    assert "Skipping upload of 'file', already cached" in log
    assert "[finalize] save the snapshot (cached)" in log
    assert uncached(build(template(force=True), name)[1]) == [2]
    assert output(name, "cat copy") != first
    (tmp_path / "file").write_text("two\n")
    assert uncached(build(template(), name)[1]) == [1, 2]
    assert output(name, "head -1 copy") == "two\n"


@slow
def test_a_dockerfile_builds_with_the_async_client(name, tmp_path):
    (tmp_path / "a.txt").write_text("a\n")
    (tmp_path / "Dockerfile").write_text(
        "FROM small\nARG N=2\nENV PRICE=${N}0\nWORKDIR /app\nCOPY *.txt ./\nRUN <<EOF\nid -un >>a.txt\nEOF\n"
    )
    template = AsyncTemplate(file_context_path=tmp_path).from_dockerfile(
        str(tmp_path / "Dockerfile")
    )
    Blocking(AsyncTemplate).build(template, name, cpu_count=2, memory_mb=1024)
    assert output(name, "id -un; cat a.txt; echo $PRICE") == "user\na\nroot\n20\n"


@slow
def test_tags_name_builds_until_the_template_is_deleted(name):
    def variant(value):
        return Template().from_image("small").set_envs({"VARIANT": value})

    one, _ = build(variant("1"), f"{name}:v1", tags=["stable"])
    with pytest.raises(e2b.SandboxException, match="default does not exist"):
        Sandbox.create(name)
    two, _ = build(variant("2"), name)
    assert Template.assign_tags(name, "stable").build_id == two.build_id
    references = [
        f"{name}:v1",
        f"{name}:stable",
        f"{name}:{one.build_id}",
        two.template_id,
    ]
    assert [output(it, "echo -n $VARIANT") for it in references] == ["1", "2", "1", "2"]

    Template.remove_tags(name, "v1")
    assert [Template.exists(it) for it in (name, f"{name}:stable", f"{name}:v1")] == [
        True,
        True,
        False,
    ]
    assert {tag.tag: tag.build_id for tag in Template.get_tags(name)} == dict.fromkeys(
        ["default", "stable"], two.build_id
    )
    info = Template.get_info(name)
    assert (info.default_build.build_id, info.build_count, info.spawn_count) == (
        two.build_id,
        2,
        4,
    )
    assert [it.build_id for it in Template.list_builds(name).next_items()] == [
        two.build_id,
        one.build_id,
    ]
    assert [name] in [it.names for it in Template.list().next_items()]

    with Sandbox.create(name) as box:
        with pytest.raises(e2b.SandboxException, match="^409"):
            box.create_snapshot(name=name)
        assert [
            Template.delete(name),
            Template.delete(name),
            Template.exists(name),
        ] == [True, False, False]
        assert box.commands.run("echo $VARIANT").stdout == "2\n"


@slow
def test_a_failure_names_its_step_and_leaves_the_last_build_in_use(name):
    def base():
        return Template().from_image("small")

    build(base().set_envs({"KEPT": "yes"}), name)
    failures = [
        (
            base().set_envs({"A": "b"}).run_cmd("seq 250; exit 3"),
            "2",
            "failed with status 3",
        ),
        (base().run_cmd("true", user="nobody-here"), "1", 'no user "nobody-here"'),
        (
            base().set_start_cmd("echo 250; exit 4", "false"),
            "finalize",
            "start command failed with status 4",
        ),
    ]
    for template, step, words in failures:
        reason = finished(Template.build_in_background(template, name)).reason
        assert reason.step == step
        assert words in reason.message
        assert step == "1" or reason.log_entries[-2].message == "  | 250"
    log = []
    with pytest.raises(e2b.BuildException, match="seq 250"):
        Template.build(failures[0][0], name, on_build_logs=log.append)
    assert [it.message for it in log if "|" in it.message] == [
        f"  | {n + 1}" for n in range(250)
    ]
    assert output(name, "echo $KEPT") == "yes\n"


def test_a_build_cannot_reach_beyond_the_ceiling(name):
    base = Template().from_base_image()
    with pytest.raises(e2b.BuildException, match="base-images"):
        Template.build(Template().from_image("localhost/none:1"), name)
    with pytest.raises(e2b.BuildException, match="raises `memory`"):
        Template.build(base, name, memory_mb=2048)
    assert not Template.exists(name)
    for operators in ["base", "default", "default:mine"]:
        with pytest.raises(e2b.BuildException, match="^409"):
            Template.build(base, operators)
    assert [
        Template.delete("default"),
        Template.exists("default"),
        Template.exists("base"),
    ] == [False, True, True]


def test_an_uploads_url_opens_that_upload_once(server, name):
    key = {"X-API-Key": server.key}
    template = httpx.post(
        f"{server.url}/v3/templates", json={"name": name}, headers=key
    ).json()["templateID"]
    own, other = (hashlib.sha256(secrets.token_bytes()).hexdigest() for _ in range(2))

    def link(digest):
        return httpx.get(
            f"{server.url}/templates/{template}/files/{digest}", headers=key
        ).json()

    url = link(own)["url"]
    for wrong in [url.replace(own, other), url.partition("?")[0]]:
        assert httpx.put(wrong, content=b"x", headers=key).status_code == 403
    assert [httpx.put(url, content=b"x").status_code for _ in range(2)] == [200, 403]
    assert [link(own)["present"], link(other)["present"]] == [True, False]
