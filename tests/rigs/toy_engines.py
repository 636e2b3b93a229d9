"""Put the toy server where `echodraft demo` looks for an engine."""

from tests.rigs import toy_server

_MODULES = {"vllm": "vllm/entrypoints/cli/main.py", "sglang": "sglang/launch_server.py"}


def install_toy_engines(folder, monkeypatch, **devices):
    """Each keyword is an engine, with its device or with `None` for one that finds no device."""
    for engine in devices:
        (folder / _MODULES[engine]).parent.mkdir(parents=True)
        (folder / _MODULES[engine]).symlink_to(toy_server.__file__)
    diagnosis = {
        "engines": [
            {"name": engine, "version": "1", "device": device, "backend": device and "host"}
            for engine, device in devices.items()
        ],
        "problems": [f"{name} finds no device." for name, device in devices.items() if not device],
        "warnings": [],
    }
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setattr("echodraft.tools.demo.engines.diagnose", lambda _: diagnosis)
    monkeypatch.setattr("echodraft.tools.demo.engines.installed_version", devices.__contains__)
