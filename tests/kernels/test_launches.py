"""What a step costs a device, and what the Triton backend refuses."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from echodraft import DraftConfig, Drafter
from echodraft.drafting.device import launcher as launcher_module
from echodraft.drafting.device.launcher import Launcher
from echodraft.drafting.model import PROBABILITY_ONE
from echodraft.drafting.preload import Preload
from echodraft.kernels.drafter.state import SCAN_BLOCK

CONFIG = DraftConfig(max_draft_tokens=3, memory_mb=0.01)


def make_launcher(rows, length, room):
    tokens = torch.arange(room, dtype=torch.int32).repeat(rows, 1) % 7
    launcher = Launcher(CONFIG, tokens, torch.full((rows,), length, dtype=torch.int32))
    for slot in range(rows):
        launcher.open(slot, length - 2, "")
    return launcher, torch.arange(rows), torch.ones(rows, dtype=torch.int32)


@pytest.mark.parametrize(("rows", "length", "parts"), [(1, 40, 1), (3, 2 * SCAN_BLOCK + 1, 3)])
def test_a_step_is_six_launches_that_follow_the_real_length(launches, rows, length, parts):
    launcher, slots, wanted = make_launcher(rows, length, room=1 << 17)
    launches.clear()
    launcher.settle(slots, CONFIG.max_draft_tokens + 1)
    launcher.propose(slots, wanted, length, 0.1, 3)
    assert len(launches) == 6
    assert dict(launches)["scan_kernel"] == (rows, parts)


def test_a_step_runs_no_torch_operation_so_neither_allocates_nor_waits(monkeypatch):
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, function, *_):
            pytest.fail(f"a step ran {function}")

    launched = []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *args, **kwargs: launched.append(grid)

    launcher, slots, wanted = make_launcher(2, 40, room=64)
    for name in vars(launcher_module):
        if name.endswith("_kernel"):
            monkeypatch.setattr(launcher_module, name, Kernel())
    with Refuse():
        launcher.open(0, 40, "")
        launcher.settle(slots, 4)
        launcher.propose(slots, wanted, 40, 0.1, 3)
    assert len(launched) == 7


def test_every_output_is_written_and_confidences_are_conditional():
    launcher, slots, wanted = make_launcher(2, 64, room=64)
    launcher.settle(slots, 2)
    for output in launcher.drafts:
        output.fill_(77)
    wanted[0] = 0
    drafts = launcher.propose(slots, wanted, 64, 0.1, 2)
    assert drafts.lengths.tolist() == [0, 2]
    assert drafts.tokens.tolist() == [[0, 0, 0], [1, 2, 0]]
    first, second, third = drafts.probabilities[1]
    assert drafts.confidences[1].tolist() == [first / PROBABILITY_ONE, second / first, third]
    assert not drafts.probabilities[0].any()
    assert not drafts.confidences[0].any()


def test_a_wrong_estimate_of_the_length_changes_no_draft():
    launcher, slots, wanted = make_launcher(1, 3 * SCAN_BLOCK, room=3 * SCAN_BLOCK)
    found = []
    for longest in (1, 1 << 20):
        launcher.propose(slots, wanted, longest, 0.1, 1)
        found.append(launcher.state.lanes.tolist())
    assert found[0] == found[1]


def test_clearing_goes_back_to_the_preloaded_text_and_reads_it_only_if_need_be(monkeypatch):
    drafter = Drafter(CONFIG, "triton", _preload=Preload.of([([1], range(40))], 40))
    launcher = drafter._backend.launcher
    preloaded = launcher.state.memory.clone()
    drafter.start(0, [1])
    drafter.extend(0, [7, 7])
    drafter.propose([])
    assert not torch.equal(launcher.state.memory, preloaded)
    launcher.clear_memory()
    monkeypatch.delattr(Preload, "requests")
    launcher.clear_memory()
    assert torch.equal(launcher.state.memory, preloaded)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="only chains"):
        Drafter(DraftConfig(shape="tree"), backend="triton")
    drafter = Drafter(CONFIG, backend="triton")
    with pytest.raises(ValueError, match="token ids"):
        drafter.start("a", [0.5])
    drafter.start("a", [1])
    with pytest.raises(ValueError, match="in use"):
        drafter.start("a", [1])
    with pytest.raises(KeyError, match="unknown request id"):
        drafter.propose(["a", "b"])
    assert drafter.propose([]) == []


def test_without_an_accelerator_the_error_names_the_way_out(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(ValueError, match="use the 'host' backend"):
        Drafter(backend="triton")
