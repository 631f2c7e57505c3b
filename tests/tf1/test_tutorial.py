"""The porting tutorial, by its own commands. Its programs change the mode of their process."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGE = (ROOT / "docs/tutorials/port.md").read_text(encoding="utf-8")


@pytest.mark.once
@pytest.mark.slow
def test_the_three_commands_and_the_move_to_tapes(tmp_path):
    def tfgrad2(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "tfgrad2", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return set((done.stdout + done.stderr).splitlines())

    def blocks(language):
        return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)

    record, migrate, compare = (line.partition("#")[0].split()[1:] for line in blocks("sh")[0].splitlines())
    recorded, ported, compared = (text.splitlines() for text in blocks("(?:text|diff)"))
    on_sessions, on_tapes = blocks("py")
    (tmp_path / "train.py").write_text(on_sessions)
    # The page's first lines give the place of a stock map, which `record --tf1` does not see.
    assert recorded[-1] in tfgrad2(record[0], "--tf1", *record[1:])
    assert set(ported) <= tfgrad2(*migrate)
    assert compared[-1] in tfgrad2(*compare)
    (tmp_path / "train.py").write_text(on_tapes)
    assert compared[-1] in tfgrad2(*compare)
