"""Harbor's command line builds a task's Dockerfile, runs an agent in it, and has the result verified."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxQuery


# The agent that does nothing shows that the verifier can fail. It finds the template built.
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_a_task_rewards_only_its_solution(server, tmp_path, agent, reward):
    harbor = Path(sys.executable).with_name("harbor")
    task = Path(__file__).with_name("harbor-task")
    options = ["--path", task, "--env", "e2b", "--agent", agent, "--jobs-dir", tmp_path]
    subprocess.run([harbor, "run", *options], stdin=subprocess.DEVNULL, check=True)
    [path] = tmp_path.glob("*/harbor-task*/result.json")
    trial = json.loads(path.read_text())
    assert trial["exception_info"] is None
    assert trial["verifier_result"]["rewards"] == {"reward": reward}
    query = SandboxQuery(metadata={"harbor.trial_name": trial["trial_name"]})
    assert Sandbox.list(query).next_items() == []
