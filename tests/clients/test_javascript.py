import os
import subprocess
from pathlib import Path

import pytest
from host import TIMEOUT

FILES = sorted(Path(__file__).with_name("javascript").glob("*.test.cjs"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name.partition(".")[0])
def test_javascript(server, file):
    sites = {"ALLOWED_SITES": " ".join(server.allowed), "BARRED_SITE": server.barred}
    command = ["node", "--test-reporter=spec", file]
    subprocess.run(command, env=os.environ | sites, timeout=TIMEOUT, check=True)
