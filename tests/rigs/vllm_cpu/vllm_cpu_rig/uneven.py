"""Ranks that disagree: the second has other flags in its environment, and drafts other tokens."""

import os

from vllm_cpu_rig.worker import RigWorker


class UnevenWorker(RigWorker):
    def init_device(self):
        if self.rank:
            os.environ.update(ECHODRAFT="0", ECHODRAFT_TRIM="0", ECHODRAFT_MEMORY_MB="0")
        super().init_device()
        if self.rank:
            backend = self.model_runner.speculator.drafter.backend
            propose = backend.propose

            def propose_otherwise(*arguments):
                drafts = propose(*arguments)
                drafts.tokens[:, 1:] = 1
                drafts.confidences.zero_()
                return drafts

            backend.propose = propose_otherwise
