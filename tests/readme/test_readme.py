"""Runs the README's examples in order, as a user would. They download a small model."""

import os
import site
import subprocess
import venv

import pytest

from manual import ROOT, examples

COMMANDS = [
    line.split("  #")[0].strip() for line in "".join(examples("README.md", "sh")).splitlines()
]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Its environment is new, but borrows the dependencies of this one."""
    root = tmp_path_factory.mktemp("environment")
    venv.create(root, with_pip=True)
    (packages,) = root.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def shell(command, text=None):
        path = (
            variables["PATH"] if command.startswith("./run") else f"{root}/bin:{variables['PATH']}"
        )
        done = subprocess.run(
            ["bash", "-c", command],
            input=text,
            env=variables | {"PATH": path},
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return shell


@pytest.mark.parametrize("command", COMMANDS)
def test_command(shell, command):
    if command == "./run test":
        assert command in (ROOT / ".ci/run").read_text().splitlines()
    elif command.startswith("pip"):
        assert "Successfully installed bitkiln" in shell(command)
    else:
        # As the same weights begin in dense float32. Later words are near ties, which vary by CPU.
        assert shell(command).startswith("The sky is blue because")


@pytest.mark.parametrize("code", examples("README.md", "python"))
def test_python(shell, code):
    assert "Paris" in shell("python -", code)
