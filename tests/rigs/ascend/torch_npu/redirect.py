"""Make torch put on the CPU whatever is meant for the device "npu"."""

import functools

import torch
import torch.distributed
from torch.utils._device import DeviceContext

_FACTORIES = (
    *("arange", "as_tensor", "empty", "empty_strided", "eye", "full", "ones", "rand", "randint"),
    *(
        "randn",
        "tensor",
        "zeros",
        "empty_like",
        "full_like",
        "ones_like",
        "rand_like",
        "zeros_like",
    ),
)


def _on_cpu(value):
    return (
        "cpu" if isinstance(value, str | torch.device) and str(value).startswith("npu") else value
    )


def _redirect(owner, name, rewrite=_on_cpu, drop=("pin_memory",)):
    original = getattr(owner, name)

    @functools.wraps(original)
    def redirected(*args, **kwargs):
        kept = {key: rewrite(value) for key, value in kwargs.items() if key not in drop}
        return original(*map(rewrite, args), **kept)

    setattr(owner, name, redirected)


def redirect_to_cpu(npu):
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    for name in _FACTORIES:
        _redirect(torch, name)
    for owner, name in (torch.Tensor, "to"), (torch.nn.Module, "to"), (DeviceContext, "__init__"):
        _redirect(owner, name)
    torch.Tensor.npu = torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    torch.Tensor.record_stream = lambda *_: None

    # torch's C++ side has no such device, so it must not take it for the accelerator.
    torch._C._get_accelerator = lambda *_: torch.device("cpu")
    torch.accelerator.current_accelerator = lambda *_, **__: None
    module_of = torch.get_device_module
    torch.get_device_module = lambda device=None: module_of(device or "npu")

    # The vendor's `transfer_to_npu` maps these, and SGLang relies on it.
    streams = "Event", "Stream", "stream", "current_stream", "is_current_stream_capturing"
    for name in (*streams, "synchronize"):
        setattr(torch.cuda, name, getattr(npu, name))

    def over_gloo(value):
        return "gloo" if isinstance(value, str) and value == "hccl" else value

    for name in "init_process_group", "new_group":
        _redirect(torch.distributed, name, over_gloo, drop=("pg_options", "device_id"))
