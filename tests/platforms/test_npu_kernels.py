"""When the kernel hooks are installed, and that a server stops if they cannot be."""

from unittest import mock

import pytest
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

from echodraft.plugin import hooks
from echodraft.plugin import sglang as plugin
from echodraft.plugin.declarations import declared_hooks
from echodraft.plugin.hooks import StartupError
from tests.rigs.server import model_path

GATES = "SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES"
LIBDEVICE = {each.target for each in declared_hooks("sglang") if "libdevice" in each.code}
KDA = {each.target for each in declared_hooks("sglang") if each.flag == GATES}


@pytest.fixture
def register(monkeypatch):
    """Runs the entry point under some flags, and returns the kernel hooks that it asked for."""
    monkeypatch.setattr(resolution_hooks, "_HOOKS", {})
    monkeypatch.setattr(hooks, "OUTCOMES", {})  # or a hook would be applied by one test alone

    def with_flags(**flags):
        with (
            mock.patch.dict("os.environ", flags),
            mock.patch.object(HookRegistry, "register") as add,
        ):
            plugin.register()
        return {call.args[0] for call in add.call_args_list} & (LIBDEVICE | KDA)

    return with_flags


@pytest.mark.parametrize(
    ("flags", "targets"),
    [
        ({}, LIBDEVICE),
        ({GATES: "1"}, LIBDEVICE | KDA),
        ({"ECHODRAFT_NPU": "0"}, set()),
        ({"ECHODRAFT_NPU": "0", GATES: "1"}, KDA),
        ({"ECHODRAFT": "0", GATES: "1"}, set()),
    ],
)
def test_each_flag_governs_its_hooks(register, flags, targets):
    assert register(**flags) == targets


def test_other_platforms_are_untouched(register):
    with mock.patch("sglang.srt.utils.is_npu", return_value=False):
        assert not register(**{GATES: "1"})


def test_a_hook_that_did_not_take_stops_a_server_without_ngram(register):
    register()
    with pytest.raises(StartupError, match=r"CodeGenerator.*did not apply.*ECHODRAFT_NPU=0"):
        ServerArgs(model_path=model_path(), device="npu").resolve_once()


def test_a_missing_target_stops_the_server(register, monkeypatch):
    monkeypatch.delattr(next(name for name in KDA if name.endswith("kda_target_verify")))
    with pytest.raises(SystemExit, match=f"cannot hook .*kda_target_verify.*{GATES}=0"):
        register(**{GATES: "1"})


def test_a_kda_flag_is_not_ignored_on_an_unsupported_release(register):
    with (
        mock.patch("importlib.metadata.version", return_value="9.0.0"),
        pytest.raises(SystemExit, match=r"this is sglang 9\.0\.0"),
    ):
        register(**{GATES: "1"})
