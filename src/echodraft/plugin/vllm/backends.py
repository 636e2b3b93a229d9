"""Which step shapes a loaded vLLM model takes. What is not known to be safe gets the stock shape."""

from enum import IntEnum
from typing import Any, NamedTuple


class Shape(IntEnum):
    """The widths that a step's decode requests may have. Each shape includes those below it."""

    FIXED = 0
    UNIFORM = 1
    RAGGED = 2


class Support(NamedTuple):
    shape: Shape
    reason: str


_BACKENDS = "vllm.v1.attention.backends"
BUILDERS = {
    f"{_BACKENDS}.mla.triton_mla.TritonMLAMetadataBuilder": Support(
        Shape.UNIFORM, "takes rows of unequal width for prefills"
    ),
    f"{_BACKENDS}.mamba2_attn.Mamba2AttentionMetadataBuilder": Support(Shape.RAGGED, "takes any"),
    f"{_BACKENDS}.gdn_attn.GDNAttentionMetadataBuilder": Support(Shape.RAGGED, "takes any"),
}


def supported_shape(runner: Any) -> Support:
    """The most that all of a runner's backends take. Call it after `initialize_kv_cache`."""
    groups = [group for groups in runner.attn_groups for group in groups]
    return min(_builder_support(group.get_metadata_builder(0)) for group in groups)


def _builder_support(builder: Any) -> Support:
    cls = type(builder)
    row = BUILDERS.get(f"{cls.__module__}.{cls.__name__}")
    if row is not None:
        return Support(row.shape, f"{cls.__name__} {row.reason}")
    if getattr(vars(cls).get("_cudagraph_support"), "name", None) == "ALWAYS":
        return Support(Shape.RAGGED, f"{cls.__name__} declares that it takes any batch")
    return Support(Shape.FIXED, f"{cls.__name__} is not a backend that echodraft knows")
