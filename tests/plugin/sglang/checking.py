"""What the self-check's tests share, on the CPU rig and on the pretend Ascend."""

from types import SimpleNamespace

from tests.rigs import sglang_faults
from tests.rigs.sglang_scheduler import CHECKED, Engine
from tests.rigs.tiny_language import prompt_ids

# Traffic that is sent again is drafted from the memory, so its steps are wide.
FLAGS = CHECKED | {
    "ECHODRAFT_TOKEN_COST": "0.03",
    "ECHODRAFT_MEMORY_MB": "1",
    "ECHODRAFT_SHARE": "1",
}
NGRAM = {"speculative_algorithm": "NGRAM"}
PROMPTS, TOKENS = [prompt_ids(12 + 9 * seed, seed) for seed in range(3)], 24


def traffic(engine):
    """Batches of each size, twice."""
    batches = 2 * (PROMPTS[:1], PROMPTS[1:], PROMPTS)
    return [engine.serve([engine.request(each, TOKENS) for each in batch]) for batch in batches]


def decode_plainly(model_path, **fields):
    return traffic(Engine(model_path, **fields))


def check_and_serve(model_path, fault=None, prepare=None, serves=True, **fields):
    """The verdict and what the server then does, or only its `refusal`. `prepare` is run first."""
    from echodraft.plugin.hooks import StartupError

    if fault:
        sglang_faults.plant(fault)
    if prepare:
        prepare()
    try:
        engine = Engine(model_path, **NGRAM | fields)
    except StartupError as error:
        return SimpleNamespace(refusal=str(error))
    sglang_faults.HITS.clear()
    return SimpleNamespace(
        refusal=None,
        verdict=engine.worker.verdict,
        server=engine.worker.server,
        outputs=traffic(engine) if serves else None,
        hits=sglang_faults.HITS.total(),
        start_line=engine.start_line,
        log=engine.log,
    )


def assert_passed(checked):
    assert checked.refusal is None, checked.refusal
    assert checked.verdict.faults == (), checked.verdict.faults
    assert 0 < checked.verdict.steps <= 300
    assert any("the self-check passed" in line for line in checked.log)
