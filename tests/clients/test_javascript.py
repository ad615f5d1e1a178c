import os
import subprocess
from pathlib import Path

import pytest
from host import TIMEOUT

FILES = sorted(Path(__file__).with_name("javascript").glob("*.test.cjs"))


def case(file):
    marks = [pytest.mark.slow] if ".slow" in file.suffixes else []
    return pytest.param(file, id=file.name.partition(".")[0], marks=marks)


@pytest.mark.parametrize("file", [case(file) for file in FILES])
def test_javascript(server, file):
    sites = {"ALLOWED_SITES": " ".join(server.allowed), "BARRED_SITE": server.barred}
    # After a refused `runCode`, the SDK leaves a timer that would keep Node waiting.
    command = ["node", "--test-reporter=spec", "--test-force-exit", file]
    subprocess.run(command, env=os.environ | sites, timeout=TIMEOUT, check=True)
