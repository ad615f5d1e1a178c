"""`run_code` on the image of deploy/code-interpreter."""

import base64

import pytest
from e2b_code_interpreter import Sandbox
from host import TIMEOUT


def run(box, code, **options):
    execution = box.run_code(code, **options)
    assert execution.error is None, execution.error
    return execution


def test_the_libraries_are_loaded_but_not_named(interpreter):
    code = "import sys; [it in sys.modules for it in ('numpy', 'pandas', 'matplotlib.pyplot')]"
    first = run(interpreter, code)
    assert (first.text, first.execution_count) == ("[True, True, True]", 1)
    assert interpreter.run_code("pandas").error.name == "NameError"


def test_magics_work(interpreter):
    assert run(interpreter, "lines = !echo a; echo b\nlines").text == "['a', 'b']"
    assert "Wall time" in "".join(run(interpreter, "%time 1").logs.stdout)
    assert "".join(run(interpreter, "%%bash\nid -un").logs.stdout) == "user\n"
    assert interpreter.run_code("%nothing").error.name == "UsageError"


def test_a_table_comes_as_html_and_data(interpreter):
    code = "import pandas; pandas.DataFrame({'a': [1.5, None], 'b': ['x', 'y']})"
    (table,) = run(interpreter, code).results
    assert table.data == {"a": [1.5, None], "b": ["x", "y"]}
    assert "<table" in table.html


def test_a_plot_comes_as_a_picture_and_a_chart(interpreter):
    code = """
        %matplotlib inline
        import matplotlib.pyplot as plt
        plt.bar(['a', 'b'], [1, 2]); plt.title('Sales'); plt.ylabel('Price (EUR)')
        plt.show()
    """
    (plot,) = run(interpreter, code).results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert (plot.chart.title, plot.chart.y_unit) == ("Sales", "EUR")
    assert [(it.label, it.value) for it in plot.chart.elements] == [("a", 1), ("b", 2)]
    code = "from PIL import Image; Image.new('RGB', (2, 2))"
    assert base64.b64decode(run(interpreter, code).results[0].png)[1:4] == b"PNG"


@pytest.mark.parametrize("language, type", [("js", ""), ("ts", ": number")])
def test_node_keeps_its_state_through_an_error_and_an_interrupt(
    interpreter, language, type
):
    class Enough(Exception):
        pass

    def leave(_):
        raise Enough

    first = f"import path from 'path'; let x{type} = await Promise.resolve(1); console.log(path.sep)"
    assert "".join(run(interpreter, first, language=language).logs.stdout) == "/\n"
    code = "[await import('os').then((os) => os.type()), `import('os')`]"
    assert run(interpreter, code, language=language).results[0].json == [
        "Linux",
        "import('os')",
    ]
    error = interpreter.run_code("throw new RangeError('r')", language=language).error
    assert (error.name, error.value) == ("RangeError", "r")
    with pytest.raises(Enough):
        endless = "console.log(1); while (true);"
        interpreter.run_code(endless, language=language, on_stdout=leave)
    assert run(interpreter, "[x + 1]", language=language).results[0].json == [2]


def test_twenty_clones_draw_twenty_values(fuller_image):
    code = "import numpy, random, uuid; [random.random(), numpy.random.rand(), uuid.uuid4().hex]"
    drawn = []
    for _ in range(20):
        with Sandbox.create(request_timeout=TIMEOUT) as clone:
            drawn.append(run(clone, code).results[0].json)
    assert [len(set(values)) for values in zip(*drawn)] == [20, 20, 20]


def test_clones_of_a_running_node_draw_anew(interpreter):
    run(interpreter, "Math.random()", language="js")
    snapshot = interpreter.create_snapshot(request_timeout=TIMEOUT).snapshot_id
    drawn = set()
    for _ in range(3):
        with Sandbox.create(snapshot, request_timeout=TIMEOUT) as clone:
            drawn.add(run(clone, "Math.random()", language="js").text)
    assert Sandbox.delete_snapshot(snapshot)
    assert len(drawn) == 3
