"""Inspect's conformance suite for sandboxes, and an evaluation that builds its own."""

import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.util._sandbox.self_check import *
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment


@pytest.fixture(scope="module")
async def sandbox_env(server):
    """What `--sandbox e2b` gives a sample. The suite asks for it by this name."""
    provider, task = E2BSandboxEnvironment, "self_check"
    await provider.task_init(task, None)
    environments = await provider.sample_init(task, None, {})
    yield environments["default"]
    await provider.sample_cleanup(task, None, environments, interrupted=False)


def test_an_evaluation_runs_its_samples_in_a_dockerfiles_sandboxes(server, tmp_path):
    inspect = Path(sys.executable).with_name("inspect")
    options = ["--model", "none", "--display", "plain", "--log-dir", tmp_path]
    folder = Path(__file__).with_name("inspect-task")
    subprocess.run([inspect, "eval", "task.py", *options], cwd=folder, check=True)
    [path] = tmp_path.glob("*.eval")
    log = read_eval_log(path)
    assert log.status == "success", log.error
    assert [sample.scores["exact"].value for sample in log.samples] == ["C", "C"]
