"""Arctic Inference's suffix decoding, the real library, at many settings in one pass."""

from typing import NamedTuple

from echodraft import Draft
from echodraft.tools.replay.simulate import Tally, accepted_path
from echodraft.tools.replay.stock.base import StockDrafter


class Setting(NamedTuple):
    """Under the library's own names."""

    use_tree_spec: bool
    max_spec_factor: float
    max_spec_offset: float
    min_token_prob: float


# A draft is at most factor x match length + offset tokens long. The best settings lie along a
# ridge, from long and unlikely drafts when tokens are free to short and sure ones when they cost.
_MIN_PROBABILITIES = {
    (8, 0): (0, 0.1),
    (4, 0): (0.03, 0.1),
    (2, 0): (0.1, 0.35),
    (1, 3): (0.03, 0.1),
    (1, 1): (0.1, 0.35, 0.5, 0.6),
    (1, 0): (0.1, 0.35, 0.5, 0.6),
    (0.5, 0.5): (0.5,),
    (0.5, 0): (0.35, 0.5, 0.6),
}
SETTINGS = [
    Setting(tree, factor, offset, probability)
    for tree in (False, True)
    for (factor, offset), probabilities in _MIN_PROBABILITIES.items()
    for probability in probabilities
]


class ArcticSuffix(StockDrafter):
    """Its default depth, and no limit on the responses that it keeps."""

    def __init__(self, draft_tokens):
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        super().__init__(draft_tokens)
        self.cache = SuffixDecodingCache()

    def start(self, request_id, prompt_ids, scope=""):
        super().start(request_id, prompt_ids)
        self.cache.start_request(request_id, self.history(request_id))

    def extend(self, request_id, token_ids):
        super().extend(request_id, token_ids)
        self.cache.add_active_response(request_id, token_ids)

    def draft(self, request_id, setting):
        context = self.history(request_id)
        draft = self.cache.speculate(request_id, context, self.draft_tokens, **setting._asdict())
        return Draft(draft.token_ids, draft.parents, draft.probs)

    def finish(self, request_id):
        super().finish(request_id)
        self.cache.stop_request(request_id)


def replay_settings(drafter, settings, turns):
    """For each setting, what `replay` would count.

    A suffix tree depends on the text alone, not on the steps that it came in. So all settings can
    share one, which saves indexing every prompt again for each.
    """
    tallies = {setting: Tally(requests=len(turns)) for setting in settings}
    for request_id, turn in enumerate(turns):
        drafter.start(request_id, turn.prompt)
        next_step = dict.fromkeys(settings, 1)
        for done, token in enumerate(turn.output, 1):
            drafter.extend(request_id, [token])
            if done == len(turn.output):
                break
            upcoming = turn.output[done : min(done + drafter.draft_tokens, len(turn.output) - 1)]
            for setting in settings:
                if next_step[setting] == done:
                    draft = drafter.draft(request_id, setting)
                    path = accepted_path(draft, upcoming)
                    tallies[setting].count_step(draft, path)
                    next_step[setting] += len(path) + 1
        drafter.finish(request_id)
    return tallies
