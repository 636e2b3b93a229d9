"""The engines' own drafters, behind the interface that `replay` drives, one request at a time.

SGLang's is the real library. vLLM's two are Triton kernels that need a GPU to run at speed, so
these are models of them, written from vLLM 0.35's source.
"""

from collections import Counter, defaultdict
from fractions import Fraction

import numba
import numpy as np

from echodraft import Draft


def chain(tokens):
    return Draft(tokens, list(range(-1, len(tokens) - 1)), [0.0] * len(tokens))


@numba.njit
def longest_match(tokens, limit):
    """The length, up to `limit`, of the longest earlier occurrence of the suffix, and its end."""
    size, best = len(tokens), (0, 0)
    for end in range(size - 1, 0, -1):
        length = 0
        while length < min(limit, end) and tokens[end - 1 - length] == tokens[size - 1 - length]:
            length += 1
        if length > best[0]:
            best = (length, end)
            if length == limit:
                break
    return best


class Peer:
    """Keeps the running request's tokens."""

    def __init__(self, draft_tokens):
        self.draft_tokens = draft_tokens

    def start(self, _request_id, prompt_ids):
        self.tokens, self.prompt_length = np.array(prompt_ids, np.int32), len(prompt_ids)

    def extend(self, _request_id, token_ids):
        self.tokens = np.append(self.tokens, np.array(token_ids, np.int32))

    def finish(self, _request_id):
        pass

    def padded(self, tokens):
        """vLLM fills a short draft with the last token, and verifies that too."""
        return chain(tokens + [int(self.tokens[-1])] * (self.draft_tokens - len(tokens)))


class VllmNgram(Peer):
    """`ngram_gpu`, with a lookup of 2 to 5 tokens."""

    def propose(self, _request_ids):
        length, end = longest_match(self.tokens, 5)
        return [
            self.padded(self.tokens[end : end + self.draft_tokens].tolist() if length > 1 else [])
        ]


class VllmSuffix(Peer):
    """`suffix`. With a `cutoff`, its confidences cut the drafts, as in adaptive verification."""

    DEPTH = 24
    KEYS = (4, 2)
    SLOTS = 8

    def __init__(self, draft_tokens, cutoff=None):
        super().__init__(draft_tokens)
        self.cutoff = cutoff
        self.documents = []
        self.index = defaultdict(dict)  # last tokens -> slot -> (document, position)
        self.counts = np.zeros((2, 9, draft_tokens, 2))  # accepted, observed
        self.pending, self.steps = None, 0

    def finish(self, _request_id):
        number, document = (
            len(self.documents),
            self.tokens[max(self.prompt_length - 3, 0) :].tolist(),
        )
        self.documents.append(document)
        for size in self.KEYS:
            for end in range(size, len(document)):
                self.index[tuple(document[end - size : end])][number % self.SLOTS] = (number, end)

    def extend(self, request_id, token_ids):
        super().extend(request_id, token_ids)
        if self.pending:
            (counts, verified), self.pending = self.pending, None
            counts[: len(token_ids) - 1, 0] += 1
            counts[: min(len(token_ids), verified), 1] += 1
            self.steps += 1
            if self.steps % 1024 == 0:
                self.counts //= 2

    def propose(self, _request_ids):
        length, end = longest_match(self.tokens, self.DEPTH)
        tokens = self.tokens[end : end + self.draft_tokens].tolist() if length else []
        shared_length, shared = self.corpus_draft()
        source = int(shared_length > length)
        if source:
            length, tokens = shared_length, shared
        if self.cutoff is None:
            return [self.padded(tokens)]
        counts = self.counts[source, np.searchsorted([1, 2, 3, 4, 5, 6, 10, 20], length)]
        chances = np.cumprod((counts[:, 0] + 1) / (counts[:, 1] + 2))
        tokens = tokens[: int((chances >= self.cutoff).sum())]
        self.pending = (counts, len(tokens))
        return [chain(tokens)]

    def corpus_draft(self):
        """For each match length, the matches that reach it vote. The most agreed chain wins."""
        tail = self.tokens[-self.DEPTH :].tolist()
        places = {p for size in self.KEYS for p in self.index.get(tuple(tail[-size:]), {}).values()}
        matches = []
        for number, end in sorted(places, reverse=True):  # the newest wins a tie
            document, length = self.documents[number], 0
            while length < min(end, len(tail)) and document[end - 1 - length] == tail[-1 - length]:
                length += 1
            matches.append((length, document[end : end + self.draft_tokens]))
        best = (0, 0, [])
        for length in {length for length, _ in matches}:
            voters = [rest for reach, rest in matches if reach >= length]
            size, votes, tokens = len(voters), 0, []
            while voters := [rest for rest in voters if rest]:
                [(token, count)] = Counter(rest[0] for rest in voters).most_common(1)
                votes += count
                tokens.append(token)
                voters = [rest[1:] for rest in voters if rest[0] == token]
            best = max(best, (Fraction(votes, size), length, tokens))
        return best[1:]


class SglangNgram(Peer):
    """SGLang's C++ trie with its default settings, fed as its worker feeds it."""

    DEPTH = 18

    def __init__(self, draft_tokens):
        from sglang.srt.speculative.cpp_ngram.ngram_corpus import NgramCorpus

        super().__init__(draft_tokens)
        self.corpus = NgramCorpus(
            max_trie_depth=self.DEPTH,
            max_bfs_breadth=10,
            draft_token_num=draft_tokens + 1,
            capacity=10_000_000,
        )

    def start(self, request_id, prompt_ids):
        super().start(request_id, prompt_ids)
        self.corpus.batch_put([self.tokens[-1024:].tolist()])

    def propose(self, request_ids):
        tail, width = self.tokens[-self.DEPTH :].tolist(), self.draft_tokens + 1
        self.corpus.synchronize()
        tokens, mask = self.corpus.batch_get(request_ids, [tail], [len(self.tokens)])
        self.corpus.batch_put([tail])
        parents = (np.tril(mask.reshape(width, width), -1) * np.arange(width)).max(axis=1) - 1
        return [Draft(tokens[1:].tolist(), parents[1:].tolist(), [0.0] * self.draft_tokens)]

    def finish(self, request_id):
        self.corpus.erase_match_state([request_id])
