"""SGLang's whole argument resolution, as on a machine with one of NVIDIA's GPUs."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

# Compute capability, and MiB of memory.
GPUS = {"A100": ((8, 0), 81920), "H100": ((9, 0), 81559), "B200": ((10, 0), 183359)}
OTHER_GPUS = {"RTX 5090": ((12, 0), 32607)}  # only for the tests that name them
_READ_THE_MEMORY = (
    "sglang.srt.arg_groups.memory_hook",
    "echodraft.plugin.sglang.config.draft_length",
)


@contextmanager
def pretend(gpu):
    from sglang.srt.runtime_context import override_platform

    (major, minor), memory = (GPUS | OTHER_GPUS)[gpu]
    facts = {
        "is_cuda": True,
        "has_flashinfer": True,
        "device_capability": (major, minor),
        "device_sm": 10 * major + minor,
        **dict.fromkeys(("is_sm90", "is_hopper_with_cuda_12_3"), major == 9),
        "is_sm100": major == 10,
        "is_sm120": major == 12,
        "is_blackwell": major >= 10,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ"))  # resolution sets some variables
        stack.enter_context(override_platform(**facts))
        stack.enter_context(
            mock.patch("torch.cuda.get_device_capability", return_value=(major, minor))
        )
        for module in _READ_THE_MEMORY:
            stack.enter_context(
                mock.patch(f"{module}.get_device_memory_capacity", return_value=memory)
            )
        yield


def resolve(gpu, model, **fields):
    """The `ServerArgs`, resolved. Call it within `forked`, so that the plugins are loaded."""
    from sglang.srt.server_args import ServerArgs

    with pretend(gpu):
        arguments = ServerArgs(model_path=model, device="cuda", **fields)
        arguments.resolve_once()
    return arguments


def lay_out_masks_as_on_a_gpu():
    """On a CPU, SGLang's verify mask has no columns for the context. Call it within `forked`."""
    from echodraft.plugin.sglang.config import capabilities

    full_mask = capabilities._full_mask
    capabilities._full_mask = lambda facts, rows: full_mask(replace(facts, device="cuda"), rows)
