"""SGLang's NGRAM: a trie of recent text, searched breadth first from each suffix that it holds.

In place of the trie, the model keeps the text, with each position chained to the last one that had
the same context.
"""

from collections.abc import Hashable

import numpy as np

from echodraft.drafting.draft import Draft
from echodraft.drafting.tokens import TokenIds
from echodraft.jit.compile import entry_point, helper
from echodraft.tools.replay.stock.base import END, Ints, StockDrafter
from echodraft.tools.replay.stock.ring import bucket, match_length

_PROMPT_TAIL = 1024
_MAX_CONTEXT = 17
_MAX_BREADTH = 10
_ORDERS = (1, 2, 4, 8)
_MAX_WALK = 256


@entry_point
def _store(ring: Ints, heads: Ints, links: Ints, cursor: int, text: Ints, known: int) -> None:
    """Write `text` at `cursor`, and chain all of it but the first `known` tokens."""
    for end in range(len(text)):
        position = cursor + end & len(ring) - 1
        ring[position] = text[end]
        for level in range(len(_ORDERS)):
            if end >= max(known, _ORDERS[level]):
                head = bucket(text, end, _ORDERS[level], heads.shape[1])
                if heads[level, head] != position:
                    links[level, position] = heads[level, head]
                    heads[level, head] = position
    ring[cursor + len(text) & len(ring) - 1] = END


@helper
def _successors(ring: Ints, heads: Ints, links: Ints, context: Ints, out: Ints) -> int:
    """Fill `out` with the latest distinct tokens that followed `context`. Returns how many."""
    size, level = len(context), len(_ORDERS) - 1
    while _ORDERS[level] > size:
        level -= 1
    position = heads[level, bucket(context, size, _ORDERS[level], heads.shape[1])]
    count = 0
    for _ in range(_MAX_WALK):
        if position < 0 or count == len(out):
            break
        fresh = ring[position] != END and match_length(ring, position, context, size, size) == size
        for index in range(count):
            fresh &= out[index] != ring[position]
        if fresh:
            out[count] = ring[position]
            count += 1
        position = links[level, position]
    return count


@entry_point
def _grow(ring: Ints, heads: Ints, links: Ints, tail: Ints, nodes: Ints, scratch: Ints) -> None:
    """Fill `nodes`, [3, 1 + draft tokens]: each node's token, parent and depth. 0 is the root."""
    tokens, parents, depths = nodes[0], nodes[1], nodes[2]
    context, found, queue = scratch[0], scratch[1], scratch[2]
    size = 1
    for matched in range(len(tail), 0, -1):
        queue[0] = first = 0
        last = 1
        while first < last and size < len(tokens):
            node = queue[first]
            first += 1
            length = matched + depths[node]
            if length > _MAX_CONTEXT:
                continue
            ancestor = node
            for index in range(length - 1, -1, -1):
                context[index] = tokens[ancestor] if ancestor else tail[index - matched]
                ancestor = parents[ancestor]
            breadth = 1 + (_MAX_CONTEXT - length) * (_MAX_BREADTH - 1) // _MAX_CONTEXT
            for index in range(_successors(ring, heads, links, context[:length], found[:breadth])):
                child = 1
                while child < size and (parents[child] != node or tokens[child] != found[index]):
                    child += 1
                if child == len(tokens):
                    return
                tokens[child], parents[child], depths[child] = found[index], node, depths[node] + 1
                size = max(size, child + 1)
                queue[last] = child
                last += 1


class SglangNgram(StockDrafter):
    def __init__(self, draft_tokens: int) -> None:
        super().__init__(draft_tokens)
        size = 1 << 21
        self._text = (
            np.full(size, END, np.int32),
            np.full((len(_ORDERS), size // 2), -1, np.int32),
            np.full((len(_ORDERS), size), -1, np.int32),
        )
        self._scratch = np.zeros((3, max(draft_tokens + 1, _MAX_CONTEXT)), np.int32)
        self._stored: dict[Hashable, int] = {}
        self._cursor = 0
        self._last_writer: Hashable = None

    def start(self, request_id: Hashable, prompt_ids: TokenIds, scope: str = "") -> None:
        super().start(request_id, prompt_ids[-_PROMPT_TAIL:])
        self._stored[request_id] = 0
        self._store(request_id)

    def finish(self, request_id: Hashable) -> None:
        super().finish(request_id)
        del self._stored[request_id]

    def draft(self, request_id: Hashable) -> Draft:
        nodes = np.zeros((3, self.draft_tokens + 1), np.int32)  # SGLang pads with token 0
        _grow(*self._text, self.history(request_id)[-_MAX_CONTEXT:], nodes, self._scratch)
        self._store(request_id)
        return Draft(nodes[0, 1:].tolist(), (nodes[1, 1:] - 1).tolist(), [0.0] * self.draft_tokens)

    def _store(self, request_id: Hashable) -> None:
        history, stored = self.history(request_id), self._stored[request_id]
        known = min(stored, _MAX_CONTEXT)
        if known and self._last_writer == request_id:
            self._cursor -= known + 1  # the context is in place, so the text just goes on
        text = history[stored - known :]
        _store(*self._text, self._cursor, text, known)
        self._cursor += len(text) + 1
        self._stored[request_id], self._last_writer = len(history), request_id
