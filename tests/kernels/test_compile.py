"""Every launch compiles for real GPUs, once, and keeps its values in registers."""

import json
import os
import subprocess
import sys

import pytest
import triton

from benchmarks import sass

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]
KERNELS = ["apply", "decay", "grow", "insert", "learn", "match", "probe", "scan", "start"]
STAGE_BINARIES = ["stage"] * 4  # for int32 or int64 in each of its two inputs
JOINT_BINARIES = ["halve", "stage_head", "stage_head"]
RECYCLING_BINARIES = ["base", "block_maxima", "rows", "take", "top_k"]
TREE_BINARIES = ["round", "tree"]
# Bytes: with a second loop over tokens, or with the votes of rows, a few values wait on the stack.
JOINT_SPILL = RECYCLING_SPILL = 64
# Recycling takes more on sm_80, and with drafts of 255. To save and load those values is one or two
# in a hundred of the kernel's instructions.
CROWDED_SPILL = 96
ATTENTION_SPILL = 64  # on sm_80, whose matrix products take both operands from registers
TREES = {"recycles": True, "shape": "tree", "max_draft_tokens": 63}
# Tritons that are older than either engine's leave a few more words there.
COMPILER_SPILL = {"3.6": 8, "3.7": 16}.get(triton.__version__.rpartition(".")[0], 0)
# Each vendor and each variant of the kernels once. The test of barriers compiles the plain one.
QUICK = [
    ("sm_90", {"joint": True, "max_draft_tokens": 16}),
    ("gfx942", {"preloaded": True} | TREES),
]


def compiled(target, settings):
    command = [sys.executable, "-m", "tests.rigs.triton_compile", target, json.dumps(settings)]
    return json.loads(subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"}))


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        *QUICK,
        *(
            pytest.param(target, settings, marks=pytest.mark.slow)
            for settings in ({}, TREES, {"joint": True, "preloaded": True, "recycles": True})
            for target in TARGETS
            if (target, settings) not in QUICK
        ),
        pytest.param("sm_90", {"memory_mb": 0, "max_draft_tokens": 1}, marks=pytest.mark.slow),
        pytest.param("sm_90", TREES | {"max_draft_tokens": 255}, marks=pytest.mark.slow),
        pytest.param("sm_90", {"share": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_kernel_compiles_once_and_stays_in_registers(target, settings):
    binaries = compiled(target, settings)
    names = [binary["kernel"].removesuffix("_kernel") for binary in binaries]
    joint, recycles, trees = (name in settings for name in ("joint", "recycles", "shape"))
    further = JOINT_BINARIES * joint + RECYCLING_BINARIES * recycles + TREE_BINARIES * trees
    assert sorted(names) == sorted(KERNELS + STAGE_BINARIES + further)
    allowed = COMPILER_SPILL + JOINT_SPILL * joint + RECYCLING_SPILL * recycles
    if recycles and (target == "sm_80" or settings.get("max_draft_tokens") == 255):
        allowed += CROWDED_SPILL
    assert [binary for binary in binaries if binary["spilled"] > allowed] == []


LLAMA = {"heads": [32, 8], "head_size": 128}
# The bytes of shared memory that a program may have. The least of any GPU with Triton is 64 KiB.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10, "gfx942": 64 << 10}
QUICK_TREES = [
    ("sm_90", LLAMA | {"fp8": "float8_e4m3fn"}),
    ("gfx942", LLAMA | {"rocm": True}),
]
OTHER_HEADS = [
    LLAMA,
    {"heads": [28, 4], "head_size": 80, "dtype": "float16"},
    {"heads": [16, 1], "head_size": 256},
    {"heads": [9, 3], "head_size": 64, "dtype": "float32"},
]


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        *QUICK_TREES,
        *(pytest.param(t, s, marks=pytest.mark.slow) for s in OTHER_HEADS for t in TARGETS),
        pytest.param("sm_100", QUICK_TREES[0][1], marks=pytest.mark.slow),
        pytest.param("gfx942", LLAMA | {"fp8": "float8_e4m3fnuz"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_kernel_of_a_step_with_trees_compiles_once_and_fits(target, settings):
    binaries = compiled(target, settings)
    assert sorted(binary["kernel"].removesuffix("_kernel") for binary in binaries) == [
        *("keep_trees", "merge_splits", "move_kv", "tree_attention", "tree_rows", "walk")
    ]
    assert max(binary["shared_bytes"] for binary in binaries) <= SHARED_BYTES[target]
    if settings.get("dtype") != "float32":  # which is for tests, and has no tensor cores
        assert [binary for binary in binaries if binary["spilled"] > ATTENTION_SPILL] == []


def test_a_token_takes_few_barriers_and_rounds_of_loads_and_an_sm_holds_several_programs():
    command = [sys.executable, "-m", "benchmarks.kernel_counts"]
    output = subprocess.check_output(
        command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True
    )
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    rows = {name: dict(zip(table[0][1:], cells, strict=True)) for name, *cells in table[2:]}
    for name, most in ("grow_kernel, each draft", 15), ("learn_kernel, each committed", 19):
        row = rows.pop(f"{name} token")
        assert 0 < int(row["Rounds of loads"]) <= most
        assert 0 < int(row["Barriers"]) <= 34
    assert all(int(row["Programs on an SM"]) >= 2 for row in rows.values())


def test_loads_share_a_round_unless_one_is_used_before_the_next_is_issued():
    def code(*lines):
        return sass.parse("".join(f"/*{16 * n:04x}*/ {line} ;" for n, line in enumerate(lines)))

    first, second = "LDG.E.64 R2, desc[UR4][R8.64]", "LDG.E R4, desc[UR4][R10.64]"
    uses = "IADD3 R5, R3, 0x1, RZ", "STG.E desc[UR4][R8.64], R4"
    assert sass.load_rounds(code(first, second, *uses)) == 1
    assert sass.load_rounds(code(first, uses[0], second, uses[1])) == 2
    # The jump after the exit leads back from code that is out of line: it is no loop.
    listing = code(
        "@P1 BRA 0x50", first, "BAR.SYNC 0x0", "@P0 BRA 0x10", "EXIT", second, "BRA 0x10"
    )
    assert sass.counts(sass.main_loop(listing)) == {
        "instructions": 3,
        "barriers": 1,
        "load_rounds": 0,
    }
