"""Every scheduler has the flags that the server was launched with, or start-up stops."""

import os
import pickle
from unittest import mock

import pytest

from echodraft.flags import read_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.config.launch_flags import adopt_flags
from tests.plugin.sglang.test_settings import resolved_arguments


def test_a_scheduler_takes_the_flags_from_its_arguments():
    with mock.patch.dict(os.environ, ECHODRAFT_MEMORY_MB="3"):
        launched, arguments = read_flags(), resolved_arguments(attention_backend="fa3")
    with mock.patch.dict(os.environ, ECHODRAFT_MEMORY_MB="5", ECHODRAFT_TRIM="0"):
        adopt_flags(pickle.loads(pickle.dumps(arguments)))
        assert read_flags() == launched


def test_ray_is_refused_because_its_schedulers_would_run_the_stock_drafter():
    with pytest.raises(StartupError, match=r"Ray actors load no plugin.*Launch without Ray"):
        resolved_arguments(attention_backend="fa3", use_ray=True)
