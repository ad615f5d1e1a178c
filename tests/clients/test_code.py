"""`run_code` of the Python SDK, on the default image. tests/frameworks has the tests on the fuller one."""

import base64
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from blocking import finish
from e2b_code_interpreter import (
    AsyncSandbox,
    NotFoundException,
    Sandbox,
    SandboxException,
    TimeoutException,
)
from host import TIMEOUT

slow = pytest.mark.slow
DRAW = "import random, uuid; print(random.random(), uuid.uuid4())"


@pytest.fixture(scope="module")
def box(server):
    sandbox = Sandbox.create(timeout=3600, envs={"GIVEN": "1"}, request_timeout=TIMEOUT)
    yield sandbox
    sandbox.kill()


@pytest.fixture
def create(box):
    made = []

    def create(*args, **options):
        made.append(Sandbox.create(*args, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


def text(box, code, **options):
    execution = box.run_code(code, **options)
    assert execution.error is None, execution.error
    return execution.text


def stdout(box, code, **options):
    execution = box.run_code(code, **options)
    assert execution.error is None, execution.error
    return "".join(execution.logs.stdout)


def test_a_cell_gives_its_output_and_value_and_keeps_its_state(box):
    first = box.run_code(
        "import os, sys\nx = 1\nprint('größe\\u2028', file=sys.stderr)"
    )
    assert (first.execution_count, first.results) == (1, [])
    assert "".join(first.logs.stderr) == "größe\u2028\n"
    second = box.run_code("print(os.getcwd(), os.getuid(), os.environ['GIVEN'])\nx + 1")
    assert (second.execution_count, second.text) == (2, "2")
    assert "".join(second.logs.stdout) == "/home/user 1000 1\n"


def test_an_error_has_its_name_value_and_lines(box):
    error = box.run_code("def f():\n    raise KeyError(7)\nf()").error
    assert (error.name, error.value) == ("KeyError", "7")
    assert "raise KeyError(7)" in error.traceback and "cinderbox" not in error.traceback
    assert box.run_code("def f(:").error.name == "SyntaxError"


def test_a_result_comes_in_each_form_that_it_has(box):
    code = """
        class Rich:
            def _repr_html_(self): return '<b>x</b>'
            def _repr_png_(self): return bytes(range(256))
            def _repr_latex_(self): raise ValueError
            def _repr_mimebundle_(self, include, exclude): return {'text/markdown': 'm'}
        display(Rich())
        {'a': [1, float('nan')]}
    """
    shown, main = box.run_code(code).results
    assert (shown.is_main_result, shown.html, shown.markdown) == (
        False,
        "<b>x</b>",
        "m",
    )
    assert base64.b64decode(shown.png) == bytes(range(256))
    assert (main.is_main_result, main.json) == (True, {"a": [1, None]})


def test_bash_keeps_its_state_and_a_cell_has_variables_of_its_own(box):
    value = {"ONCE": "it's $(a)\n!b"}
    assert stdout(box, 'cd /tmp; y=2; echo "$ONCE"', language="bash", envs=value) == (
        "it's $(a)\n!b\n"
    )
    assert stdout(box, "echo $PWD $y ${ONCE-gone}", language="bash") == "/tmp 2 gone\n"
    assert (
        box.run_code("PROMPT_COMMAND=:; (exit 3)", language="bash").error.value
        == "exit status 3"
    )
    look = "import os; os.environ.get('ONCE', 'gone')"
    assert [text(box, look, envs={"ONCE": "1"}), text(box, look)] == ["1", "gone"]


class Enough(Exception):
    pass


def leave(_):
    raise Enough


@pytest.mark.parametrize(
    "language, endless, show",
    [
        ("python", "kept = 5; print(1)\nwhile True: pass", "print(kept)"),
        pytest.param("bash", "kept=5; echo 1; sleep 9999", "echo $kept", marks=slow),
    ],
)
def test_output_streams_and_a_client_that_leaves_interrupts(
    box, language, endless, show
):
    with pytest.raises(Enough):
        box.run_code(endless, language=language, on_stdout=leave)
    assert stdout(box, show, language=language) == "5\n"


def test_another_sandboxs_tokens_open_no_context(server, box, create):
    other = create()
    theirs = {
        "X-Access-Token": other._envd_access_token,
        "E2B-Traffic-Access-Token": other.traffic_access_token,
    }
    target = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"}
    context = box.list_code_contexts()[0]
    calls = [
        ("POST", "/execute"),
        ("GET", "/contexts"),
        ("POST", "/contexts"),
        ("POST", f"/contexts/{context.id}/restart"),
        ("DELETE", f"/contexts/{context.id}"),
    ]
    with httpx.Client(base_url=server.url, headers=target) as client:
        for method, path in calls:
            for tokens in ({}, theirs, {"X-API-Key": server.key}):
                reply = client.request(method, path, headers=tokens, json={"code": "1"})
                assert reply.status_code in (401, 403), (path, tokens)
        own = {"E2B-Traffic-Access-Token": box.traffic_access_token}
        assert client.get("/contexts", headers=own).status_code == 200
        assert (
            client.post("/execute", headers=own, json={"code": "1"}).status_code == 401
        )
    text(box, "secret = 1")
    assert other.run_code("secret").error.name == "NameError"
    assert stdout(other, DRAW) != stdout(box, DRAW)
    with pytest.raises(NotFoundException):
        other.run_code("1", context=box.create_code_context(language="bash"))


@slow
def test_the_sdks_timeout_interrupts(box):
    with pytest.raises(TimeoutException):
        box.run_code("import time; before = 1; time.sleep(9999)", timeout=7)
    assert text(box, "before") == "1"


@slow
def test_contexts_are_apart_and_can_be_restarted_and_removed(box):
    context = box.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    assert context.id in [it.id for it in box.list_code_contexts()]
    assert text(box, "import os; own = os.getcwd(); own", context=context) == "/tmp"
    assert box.run_code("own").error.name == "NameError"
    box.restart_code_context(context)
    again = box.run_code("own", context=context)
    assert (again.error.name, again.execution_count) == ("NameError", 1)
    box.remove_code_context(context)
    assert context.id not in [it.id for it in box.list_code_contexts()]
    for call in (box.restart_code_context, box.remove_code_context):
        with pytest.raises(NotFoundException):
            call(context)


@slow
def test_wrong_calls_are_explained(box):
    with pytest.raises(SandboxException, match="use one of python, bash"):
        box.run_code("1", language="cobol")
    with pytest.raises(SandboxException, match="needs `node`"):
        box.run_code("1", language="js")
    with pytest.raises(SandboxException, match="no folder /missing"):
        box.create_code_context(cwd="/missing")
    with pytest.raises(SandboxException, match="400"):
        box.run_code("1", envs={"A=B": "1"})
    assert "needs IPython" in box.run_code("%time 1").error.value


@slow
def test_a_context_outlives_its_process(box):
    context = box.create_code_context()
    error = box.run_code("import os; os._exit(3)", context=context).error
    assert error.name == "KernelDied" and "status 3" in error.value
    assert text(box, "kept = 1; 1 + 1") == "2"
    greedy = "hoard = []\nwhile True: hoard.append(b'x' * 2**24)"
    assert "lack of memory" in box.run_code(greedy, context=context).error.value
    assert [text(box, "1 + 1", context=context), text(box, "kept")] == ["2", "1"]


@slow
def test_the_interpreter_comes_back_after_it_was_killed_or_the_guest_booted(create):
    box = create()
    box.commands.run("pkill -KILL -f '[c]inderbox-code'", user="root")
    assert text(box, "open('kept', 'w').write('abc')") == "3"
    box.pause(mode="filesystem")
    assert text(box.connect(request_timeout=TIMEOUT), "open('kept').read()") == "abc"


@slow
def test_cells_take_turns_and_large_ones_arrive_whole(box):
    text(box, "turns = []")
    cell = "turns.append(1); __import__('time').sleep(0.2); turns.append(2)"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: text(box, cell), range(4)))
    assert text(box, "turns") == str([1, 2] * 4)
    large = "é" * 1_000_000
    assert stdout(box, f"print('{large}')") == large + "\n"
    assert text(box, "'é' * 1_000_000") == large


@slow
def test_a_denial_is_in_the_traceback(box):
    code = "import socket; socket.gethostbyname('denied.test')"
    assert "denied denied.test" in box.run_code(code).error.traceback


@slow
def test_twenty_clones_draw_twenty_values(create):
    drawn = []
    for _ in range(20):
        sandbox = create()
        drawn += stdout(sandbox, DRAW).split()
        sandbox.kill()
    assert len(set(drawn)) == 40


@slow
def test_state_outlasts_a_pause_and_a_snapshot_whose_clones_draw_anew(create):
    box = create(envs={"WHO": "parent"})
    text(box, "import os, random; kept = 1; random.seed(1); random.random()")
    text(box, "RANDOM=1", language="bash")
    box.pause()
    assert text(box.connect(), "kept, random.random()") == "(1, 0.8474337369372327)"
    snapshot = box.create_snapshot().snapshot_id
    drawn = []
    for name in ("one", "two"):
        clone = create(snapshot, envs={"WHO": name})
        assert text(clone, "kept, os.environ['WHO']") == f"(1, '{name}')"
        assert text(clone, "os.environ['E2B_SANDBOX_ID']") == clone.sandbox_id
        drawn += stdout(clone, DRAW).split()
        drawn.append(stdout(clone, "echo $RANDOM.$RANDOM.$RANDOM", language="bash"))
    assert len(set(drawn)) == 6
    Sandbox.delete_snapshot(snapshot)


@slow
def test_any_template_with_python_runs_code_for_the_async_client_too(server):
    with e2b.Sandbox.create() as plain:
        box = finish(AsyncSandbox.connect(plain.sandbox_id))
        execution = finish(box.run_code("import getpass; getpass.getuser()"))
        assert execution.text == "user"


@slow
def test_a_sandbox_that_is_killed_under_a_cell_is_said_to_be(create):
    box = create()
    with pytest.raises(TimeoutException, match="killed"):
        code = "print(1); __import__('time').sleep(9999)"
        box.run_code(code, on_stdout=lambda _: box.kill())


@slow
def test_a_cell_that_a_pause_cuts_off_does_not_resume_its_sandbox(create):
    box = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    code = "kept = 1; print(1, end='', flush=True); __import__('time').sleep(9999)"
    execution = box.run_code(code, on_stdout=lambda _: box.pause())
    assert execution.error.name == "SandboxPaused"
    assert box.get_info().state == e2b.SandboxState.PAUSED
    assert text(box, "kept") == "1"


@slow
def test_a_new_context_has_the_users_new_groups(box):
    box.commands.run("usermod -aG audio user", user="root")
    context = box.create_code_context(language="bash")
    assert "audio" in stdout(box, "id -Gn", context=context)
