"""What each device can verify, whatever the attention backend."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Platform:
    """The defaults describe a device that sets no limits of its own.

    Attributes:
        name: As messages give it.
        trees: Whether its attention kernels can follow a tree mask.
        max_width: The most tokens that a request may verify in a step, the root included.
        min_page_size: The smallest KV page that its kernels read correctly.
    """

    name: str
    trees: bool = True
    max_width: int | None = None
    min_page_size: int = 1


# The vendor's verify attention is causal, and takes 16 query tokens a request. It refuses pages
# of 1, and pages of 16 to 64 corrupt the output.
ASCEND = Platform(name="Ascend", trees=False, max_width=16, min_page_size=128)


def platform_of(device: str) -> Platform:
    """The platform of an engine's device type, such as "cuda" or "npu"."""
    return ASCEND if device == "npu" else Platform(name=device)
