from dataclasses import dataclass

import pytest

from tfgrad2.cli import main


@dataclass(frozen=True)
class Result:
    status: int
    stdout: bytes
    err: str

    @property
    def out(self):
        return self.stdout.decode()


@pytest.fixture
def command(tmp_path, monkeypatch, capsysbinary):
    """Run the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsysbinary.readouterr()
        return Result(status, captured.out, captured.err.decode())

    return run
