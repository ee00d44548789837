"""The interpreter accepts code that the compiler refuses, and knows nothing of a GPU's limits."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from layershift.kernels.selftest import CASES

pytestmark = pytest.mark.slow

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most for one program
SINE_BYTES = 32  # the maths library reduces huge angles in an array on the stack: not a spill
ITERATION_WEIGHTS = 4 * 32  # that a thread of the matvec takes in one iteration of its loop
ALIKE = 80, 86, 89  # Triton writes the same PTX for these


@cache
def compiled_for(capabilities, *models):
    targets = ",".join(map(str, capabilities))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.cuda.compiler", targets, *models],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    return [json.loads(line) for line in output.splitlines()]


def variants(capability, *models):
    found = compiled_for(ALIKE if capability in ALIKE else (capability,), *models)
    return [variant for variant in found if variant["capability"] == capability]


def assert_fit(compiled, capability):
    assert not [v for v in compiled if v["shared"] > 1024 * SHARED_KIB[capability]]
    # Codes are multiplied as subnormal floats, so nothing may flush those to zero.
    assert not [name for v in compiled for name in v["loop"] or () if "FTZ" in name]
    if capability >= 80:
        assert not [v for v in compiled if v["stack"] > SINE_BYTES * (v["kernel"] == "_angles")]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_variant_compiles_and_fits(capability):
    compiled = variants(capability)
    assert {"_matvec", "_gemm", "_expert_gemm", "_attend"} <= {v["kernel"] for v in compiled}
    assert_fit(compiled, capability)


@pytest.mark.parametrize("capability", [*ALIKE, 90])
def test_attention_that_looks_ahead_fits_too(capability):
    compiled = variants(capability, "dflash")
    assert {v["cache"] for v in compiled if v["kernel"] == "_attend"} == {"f16", "f32", "q8_0"}
    assert_fit(compiled, capability)
    assert not [variant for variant in compiled if variant["late"]]


def test_assembling_again_gives_what_compiling_does():
    assert compiled_for((ALIKE[-1],), "dflash") == variants(ALIKE[-1], "dflash")


def test_ragged_shapes_compile_too():
    cases = [case for case in CASES if not case.startswith("matmul") or case.endswith("F16")]
    assert max(variant["shared"] for variant in variants(90, *cases)) <= 1024 * SHARED_KIB[90]


def test_the_warm_up_loads_every_variant():
    assert not [variant for variant in variants(90) if variant["late"]]


@pytest.mark.parametrize(("kind", "max_per_weight"), [("Q4_0", 3.5), ("Q4_K", 4.5)])
def test_the_matvec_loads_wide_and_keeps_to_its_own_thread(kind, max_per_weight):
    loops = [v["loop"] for v in variants(90) if (v["kernel"], v["type"]) == ("_matvec", kind)]
    assert loops
    for loop in loops:
        assert sum(loop.values()) / ITERATION_WEIGHTS < max_per_weight
        assert {name for name in loop if name.startswith("LD")} <= {"LDG.E.128", "LDG.E.64"}
        assert not [name for name in loop if name.startswith(("I2F", "BAR", "SHFL"))]
