"""Two samples at once. Each has a file of its own, which a program of the image reads."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import exact
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def add_up():
    async def solve(state, generate):
        result = await sandbox().exec(["add-up", "/srv/numbers"])
        assert result.success, result.stderr
        state.output = ModelOutput.from_content("none", result.stdout)
        return state

    return solve


@task
def sums():
    samples = [
        Sample("Add them up.", target=total, files={"/srv/numbers": numbers})
        for numbers, total in [("1 2 3", "6"), ("40 2", "42")]
    ]
    return Task(samples, solver=add_up(), scorer=exact(), sandbox=("e2b", "Dockerfile"))
