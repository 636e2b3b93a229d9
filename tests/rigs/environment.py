"""A throw-away copy of an engine's environment, to patch or to install into."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from importlib.util import source_from_cache
from pathlib import Path

from patches.series import UV, run
from tests.rigs.server import engine_environment

VENVS = Path(__file__).resolve().parents[2] / ".venvs"


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:  # another file system
        os.symlink(source, target)


def link_tree(source, target):
    """Copy a folder in seconds, bytecode and all. Change its files only through `replace`."""
    shutil.copytree(source, target, copy_function=_link, dirs_exist_ok=True)


def replace(path, text):
    """Write a new file, or leave none for `None`. Writing to the old one would reach its links."""
    path.unlink(missing_ok=True)
    if text is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


class Environment:
    """A context manager. The copy has the engine and its rig, and on request this checkout."""

    def __init__(self, engine, folder, *, echodraft=False):
        self._keeps_echodraft = echodraft
        self.engine, self.folder = engine, folder
        self.bin = folder / "bin"

    def __enter__(self):
        original = VENVS / self.engine
        if not (original / ".ready").exists():
            raise RuntimeError(f"{original} is missing: run `make .venvs/{self.engine}/.ready`")
        run(UV, "venv", "--python", original / "bin/python", self.folder)
        [self._original_packages] = original.glob("lib/*/site-packages")
        self.packages = self.folder / self._original_packages.relative_to(original)
        shutil.rmtree(self.packages)
        link_tree(self._original_packages, self.packages)
        if (ninja := original / "bin/ninja").exists():  # SGLang builds its drafter with it
            _link(ninja, self.bin / "ninja")
        if not self._keeps_echodraft:
            self.pip("uninstall", "echodraft")
        return self

    def __exit__(self, *_):
        self._keep_bytecode()
        shutil.rmtree(self.folder)

    def _keep_bytecode(self):
        """Compiling it again would double the next copy's start-up."""
        for compiled in self.packages.rglob(f"__pycache__/*.{sys.implementation.cache_tag}.pyc"):
            kept = self._original_packages / compiled.relative_to(self.packages)
            with contextlib.suppress(OSError, ValueError):  # it is only a cache
                sources = source_from_cache(compiled), source_from_cache(kept)
                if not kept.exists() and os.path.samefile(*sources):
                    kept.parent.mkdir(exist_ok=True)
                    os.link(compiled, kept)

    def pip(self, command, *arguments):
        return run(UV, "pip", command, "--python", self.folder, *arguments)

    def versions(self):
        listed = json.loads(self.pip("list", "--format=json"))
        return {package["name"]: package["version"] for package in listed}

    def variables(self, overrides=()):
        path = os.pathsep.join([str(self.bin), os.environ["PATH"]])
        # Keeps the working directory, which may be the checkout, off `sys.path`.
        return {"PATH": path, "PYTHONSAFEPATH": "1", **dict(overrides)}

    def run(self, program, *arguments, env=(), cwd=None):
        """The finished process, with its errors in `stdout` too."""
        return subprocess.run(
            [self.bin / program, *map(str, arguments)],
            env=engine_environment(self.variables(env)),
            cwd=cwd or self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    def server(self, rig, *arguments, env=(), **options):
        """One of the rigs' servers, such as `SGLang`, that runs in this environment."""
        python = str(self.bin / "python")

        class Here(rig):
            def __enter__(self):
                self._command[0] = python
                return super().__enter__()

        return Here(*arguments, env=self.variables(env), **options)
