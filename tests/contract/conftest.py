import shutil
import textwrap

import pytest

from contract import __main__ as command
from echodraft.plugin import declarations


class Project:
    """A made-up adapter and made-up releases of vLLM, under the real command."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.ours = folder / "echodraft"

    def package(self, engine, version):
        return self.folder / version / engine

    def adapter(self, names=None, **modules):
        compat = f"NAMES: dict[str, tuple[str, ...]] = {names or {}}"
        write(self.ours / "plugin/vllm", {"compat": compat, **modules})

    def release(self, version, **modules):
        """A later release starts as a copy of 0.35.0."""
        package, first = self.package("vllm", version), self.package("vllm", "0.35.0")
        if first.exists() and not package.exists():
            shutil.copytree(first, package)
        write(package, modules)

    def support(self, text):
        (self.folder / "releases.toml").write_text(textwrap.dedent(text))

    def run(self, *arguments):
        status = command.main(list(arguments))
        return status, self.capsys.readouterr().out

    def findings(self, *arguments):
        """Each on one line. The command must fail exactly if there are any."""
        status, output = self.run(*arguments)
        found = [" ".join(each.split()) for each in output.strip().split("\n\n")[1:]]
        assert status == bool(found), output
        return found


def write(package, modules):
    package.mkdir(parents=True, exist_ok=True)
    for name, text in modules.items():
        (package / f"{name}.py").write_text(textwrap.dedent(text).lstrip())


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    project = Project(tmp_path, capsys)
    project.support('[vllm."0.35.0"]')
    monkeypatch.setattr(command, "FOLDER", tmp_path)
    monkeypatch.setattr(command, "OURS", project.ours)
    monkeypatch.setattr(command, "SUPPORTED", {"vllm": command.SUPPORTED["vllm"]})
    monkeypatch.setattr(command, "fetch_package", project.package)
    monkeypatch.setattr(declarations, "_PACKAGE", project.ours)
    return project
