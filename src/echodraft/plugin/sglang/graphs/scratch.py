"""Let the attention backends of all kinds of step share their large scratch buffers.

Steps never run together, so a buffer that each step fills anew need exist only once. SGLang's
backends allocate their own, so an allocation is put off until we know whether it is shared.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from echodraft.plugin.sglang.config.backends import parts_of, row_of


class _Deferred(NamedTuple):
    placeholder: torch.Tensor
    like: torch.Tensor  # on the meta device
    allocate: Callable[[], torch.Tensor]


class _LazyAllocations(TorchFunctionMode):
    """Within this, a large new tensor is a placeholder until it is used or the block ends."""

    def __init__(self, min_elements: int) -> None:
        super().__init__()
        self._min_elements = min_elements
        self._deferred: dict[int, _Deferred] = {}

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in tree_leaves((args, kwargs)):
            self.allocate(argument)
        if func.__name__ in ("zeros", "empty") and kwargs.keys() <= {"dtype", "device"}:
            like = func(*args, **kwargs | {"device": "meta"})
            if like.numel() >= self._min_elements:
                placeholder = func(0, **kwargs)
                allocate = partial(func, *args, **kwargs)
                self._deferred[id(placeholder)] = _Deferred(placeholder, like, allocate)
                return placeholder
        return func(*args, **kwargs)

    def allocate(self, tensor: object) -> None:
        if deferred := self._deferred.pop(id(tensor), None):
            deferred.placeholder.set_(deferred.allocate())  # type: ignore[call-overload]

    def allocate_the_rest(self) -> None:
        for deferred in [*self._deferred.values()]:
            self.allocate(deferred.placeholder)

    def borrow(self, tensor: torch.Tensor, lenders: list[torch.Tensor]) -> bool:
        """Point `tensor` at the memory of the first lender that has room, if one has."""
        deferred = self._deferred.get(id(tensor))
        like = deferred.like if deferred else tensor
        for lender in lenders:
            if lender.dtype == like.dtype and lender.numel() >= like.numel():
                tensor.set_(lender.view(-1)[: like.numel()].view(like.shape))  # type: ignore[call-overload]
                self._deferred.pop(id(tensor), None)
                return True
        return False


def buffers_of(backend: object) -> Iterator[tuple[str, torch.Tensor]]:
    """A backend's tensors by name. One in a dict or a list is named `attribute.key`."""
    for name, value in vars(backend).items():
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named = {f"{name}.{key}": each for key, each in items}
        else:
            named = {name: value.buffer if isinstance(value, VerifyMask) else value}
        yield from (pair for pair in named.items() if isinstance(pair[1], torch.Tensor))


def with_workspace_of(
    own: AttentionBackend, make_backend: Callable[[], AttentionBackend]
) -> AttentionBackend:
    """A second backend like `own`. AITER's would allocate a workspace of up to tens of GiB."""
    workspaces = [dict(buffers_of(part)).get(row_of(part).workspace) for part in parts_of(own)]
    sizes = [workspace.numel() for workspace in workspaces if workspace is not None]
    if not sizes:
        return make_backend()
    with _LazyAllocations(min(sizes)) as lazy:
        backend = make_backend()
    for part, workspace in zip(parts_of(backend), workspaces, strict=True):
        if workspace is not None:
            lazy.borrow(getattr(part, row_of(part).workspace), [workspace])
    lazy.allocate_the_rest()
    return backend


class GraphScratch:
    """The buffers that the graphs of one model share, as `BackendRow.graph_scratch` names them."""

    def __init__(self, context_len: int) -> None:
        self._context_len = context_len
        # By a backend's place among the parts of a wrapper, and by the group of names.
        self._buffers: dict[tuple[int, tuple[str, ...]], list[torch.Tensor]] = defaultdict(list)

    def serve(self, backend: AttentionBackend) -> None:
        """Call it before a graph runner is made for this backend, the engine's own included."""
        if any(row_of(part).graph_scratch for part in parts_of(backend)):
            # A reference cycle would keep a released backend's buffers: SGLang freezes the heap.
            vars(backend)["init_cuda_graph_state"] = partial(self._init_state, weakref.ref(backend))

    def _init_state(self, reference: Callable[[], Any], *args: Any, **kwargs: Any) -> None:
        backend = reference()
        with _LazyAllocations(self._context_len) as lazy:
            type(backend).init_cuda_graph_state(backend, *args, **kwargs)
        for place, part in enumerate(parts_of(backend)):
            buffers = dict(buffers_of(part))
            for group in row_of(part).graph_scratch:
                shared = self._buffers[place, group]
                for tensor in (buffers[name] for name in group if name in buffers):
                    if not lazy.borrow(tensor, shared):
                        lazy.allocate(tensor)
                        shared.append(tensor)
        lazy.allocate_the_rest()
