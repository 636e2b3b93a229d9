"""Make the same calls on both backends, and compare all that they return and learn."""

import numpy as np

from echodraft import DraftConfig, Drafter
from echodraft.kernels.drafter import state as s

_COUNTERS = {
    "tokens": s.TOKENS,
    "recent_steps": s.RECENT_STEPS,
    "recent_tokens": s.RECENT_TOKENS,
    "recent_drafted": s.RECENT_DRAFTED,
}


class Twins:
    def __init__(self, preload=None, **settings):
        config = DraftConfig(**{"memory_mb": 0.25, **settings})
        self._drafters = [Drafter(config, name, _preload=preload) for name in ("host", "triton")]
        self._host, self._device = (drafter._backend for drafter in self._drafters)

    def start(self, *args):
        for drafter in self._drafters:
            drafter.start(*args)

    def extend(self, *args):
        for drafter in self._drafters:
            drafter.extend(*args)

    def finish(self, request_id):
        for drafter in self._drafters:
            drafter.finish(request_id)

    def set_counter(self, name, value):
        """Skip ahead, to where a long-running server would be."""
        self._host.state.counters[name] = self._device.backend.state.counters[_COUNTERS[name]] = (
            value
        )
        if name == "tokens":
            self._device.backend.state.counters[s.SWEEP_TO] = value

    def propose(self, request_ids, **options):
        expected, drafts = (drafter.propose(request_ids, **options) for drafter in self._drafters)
        for request_id in request_ids:
            self._compare_matches(request_id)
        self._compare_learned()
        assert drafts == expected
        return drafts

    def _compare_matches(self, request_id):
        request = self._host.state.requests[self._host._req_indices[request_id]]
        matches = self._device.backend.state.matches[self._device._req_indices[request_id]]
        fields = matches.cpu().numpy().reshape(3, -1)
        used = (request["matches"] >> np.arange(fields.shape[1]) & 1).astype(bool)
        np.testing.assert_array_equal(fields[0] > 0, used)
        for name, field in zip(("distance", "match_length", "similarity"), fields, strict=True):
            np.testing.assert_array_equal(field[used], request[name][used], name)

    def _compare_learned(self):
        host, device = self._host.state, self._device.backend.state
        rows = len(host.memory)
        assert np.array_equal(device.memory[:rows].cpu(), host.memory)
        assert np.array_equal(device.overflow[:rows].cpu(), host.overflow)
        assert np.array_equal(device.weights.cpu(), host.weights)
        for name, index in _COUNTERS.items():
            assert device.counters[index] == host.counters[name][0], name
