"""Record what would make the host wait for an accelerator, as the scheduler launches each batch.

On a CPU all tensors look alike, so the rig marks those that would be on the host, and takes every
other for the device's. A call asks for the host by naming no device, or by spelling out "cpu".
"""

import functools
import linecache
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch.overrides import TorchFunctionMode

from sglang_cpu_rig.recorder import record

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
# These need a tensor's values, or a size that depends on them.
_READS = {
    *("tolist", "item", "cpu", "numpy", "equal", "allclose", "is_nonzero", "__array__"),
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__format__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
# Code that stands in for kernels.
_KERNELS = "/triton/", "/rigs/", "torch_native_backend.py", "/history_reader.py"
_PLUMBING = "/torch/", "/sglang/srt/distributed/", "/hook_registry.py", __file__

LAUNCHES = []  # for a test in the same process, what is also logged
_state = SimpleNamespace(launched=0, processed=0, waits=None)


def _mark(result, place):
    for tensor in _tensors(result):
        tensor.untyped_storage().place = place
    return result


def _place(tensor):
    return getattr(tensor.untyped_storage(), "place", "device")


def _tensors(values):
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, (tuple, list, dict)):
        parts = values.values() if isinstance(values, dict) else values
        return [tensor for part in parts for tensor in _tensors(part)]
    return []


@functools.cache
def _is_among(path, parts):
    return any(part in path for part in parts)


def _caller():
    frame = sys._getframe()
    while _is_among(frame.f_code.co_filename, _PLUMBING):
        frame = frame.f_back
    return frame


def _is_kernel(frame):
    return _is_among(frame.f_code.co_filename, _KERNELS)


def _spells_cpu(frame):
    return _instruction_spells_cpu(frame.f_code, frame.f_lasti)


@functools.cache
def _instruction_spells_cpu(code, offset):
    first, last, *_ = [*code.co_positions()][offset // 2]
    return any('"cpu"' in linecache.getline(code.co_filename, n) for n in range(first, last + 1))


def _note(what):
    code = _caller().f_code
    is_engines = "/sglang/srt/" in code.co_filename or "/sglang/kernels/" in code.co_filename
    # On a CPU the engine pins nothing, so of its own calls only the reads tell.
    if _state.waits is not None and (what in _READS or not is_engines):
        _state.waits.add(f"{'engine' if is_engines else 'echodraft'} {code.co_name}: {what}")


def _transfer(source, non_blocking):
    if not (non_blocking and _place(source) == "pinned"):
        _note("upload from unpinned memory" if non_blocking else "blocking upload")


class Watch(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, frame = kwargs or {}, _caller()
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name == "__get__" or _is_kernel(frame):
            return result
        inputs = _tensors((args, kwargs))
        on_device = [each for each in inputs if _place(each) == "device"]
        device = kwargs.get("device")
        if name == "to":
            device = next((a for a in args if isinstance(a, str | torch.device)), device)
        to_device = device is not None and not _spells_cpu(frame)
        non_blocking = kwargs.get("non_blocking") or any(each is True for each in args)

        if name == "to" and to_device and not on_device:
            _transfer(args[0], non_blocking)
            return result.clone()
        if name in ("tensor", "as_tensor") and to_device and not on_device:
            _note("blocking upload")
        elif on_device and (name in _READS or (name == "to" and device and not to_device)):
            _note(name)
            return _mark(result.clone(), "host") if name in ("cpu", "to") else result
        elif name == "copy_" and on_device and len(on_device) < len(inputs):
            _transfer(args[_place(args[0]) == "device"], non_blocking)
        elif name in ("__getitem__", "__setitem__") and on_device:
            self._check_indexing(inputs, args[1])
        elif name == "repeat_interleave" and len(on_device) > 1 and "output_size" not in kwargs:
            _note(name)
        elif name in ("broadcast", "all_reduce") and not on_device and result is None:
            _note(f"blocking {name}")
        elif not (on_device or to_device):
            _mark([each for each in _tensors(result) if _place(each) == "device"], "host")
        return result

    @staticmethod
    def _check_indexing(tensors, index):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, list) for part in parts) or {*map(_place, tensors)} != {"device"}:
            _note("indexing across devices")
        elif any(part.dtype == torch.bool or not part.ndim for part in _tensors(parts)):
            _note("indexing by a mask or a scalar")


def _pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        result = factory(*args, **kwargs)
        return _mark(result, "pinned") if pin_memory else result

    return make


def _from_numpy(array, original=torch.from_numpy):
    return _mark(original(array), "device" if _is_kernel(_caller()) else "host")


torch.from_numpy = _from_numpy
torch.Tensor.pin_memory = lambda tensor: _mark(tensor.clone(), "pinned")
for _name in "empty", "tensor", "zeros":
    setattr(torch, _name, _pinning(getattr(torch, _name)))
torch.cpu.synchronize = lambda *_: _note("synchronize")


@plugin_hook(
    "sglang.srt.distributed.parallel_state.GroupCoordinator.broadcast_object", HookType.BEFORE
)
def note_broadcast(group, *_, **__):
    if group.world_size > 1:
        _note("blocking broadcast")


@plugin_hook(f"{SCHEDULER}.maybe_init_draft_worker", HookType.AFTER)
def watch_the_plugin(*_):
    """Its modules are told that memory can be pinned, and its events know their step."""
    from echodraft.plugin.readback import HostEvent

    for name, module in list(sys.modules.items()):
        if name.startswith("echodraft.") and hasattr(module, "is_pin_memory_available"):
            module.is_pin_memory_available = lambda *_: True
    record_time = HostEvent.record

    def record_step(event):
        event.step = _state.launched
        record_time(event)

    def synchronize(event):
        if event.step > _state.processed:
            _note("event of a step in flight")

    HostEvent.record, HostEvent.synchronize = record_step, synchronize


@plugin_hook(f"{SCHEDULER}.process_batch_result", HookType.BEFORE)
def count_result(*_, **__):
    _state.processed += 1


@contextmanager
def watching():
    """Yields the set of waits, each as "whose function: what"."""
    _state.waits = set()
    try:
        with Watch():
            yield _state.waits
    finally:
        _state.waits = None


@plugin_hook(f"{SCHEDULER}.run_batch", HookType.AROUND)
def watch(original, scheduler, batch, *args, **kwargs):
    _state.launched += 1
    mode = batch.forward_mode.name
    for name, value in list(vars(batch).items()):
        if name.endswith("_cpu") and torch.is_tensor(value):
            setattr(batch, name, _mark(value.clone(), "host"))  # it may be the device's tensor too
    with watching() as waits:
        result = original(scheduler, batch, *args, **kwargs)
    launch = {
        "mode": mode,
        "width": result.speculative_num_draft_tokens,
        "overlapped": _state.launched > _state.processed + 1,
        "waits": sorted(waits),
    }
    LAUNCHES.append(launch)
    record("launch", **launch)
    return result
