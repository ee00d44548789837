"""The Arm kernels, cross-compiled and emulated, against the portable ones."""

import subprocess
import tomllib
from pathlib import Path

import pytest

from layershift.core.weights import MATRIX_TYPES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def test_neon_gives_the_portable_kernels_answers(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (module,) = project["tool"]["setuptools"]["ext-modules"]
    sources = [ROOT / name for name in module["sources"] if not name.endswith("module.c")]
    harness, program = Path(__file__).with_name("compare.c"), tmp_path / "compare"
    flags = *module["extra-compile-args"], "-static", f"-I{sources[0].parent}"
    subprocess.run(
        ["aarch64-linux-gnu-gcc", *flags, harness, *sources, "-lm", "-o", program], check=True
    )

    lines = subprocess.check_output(
        ["qemu-aarch64", "-cpu", "neoverse-n1", program, "neon"], text=True
    )
    errors = [line.split() for line in lines.splitlines()]
    assert len(errors) == 2 * len(MATRIX_TYPES) + 7
    assert not [case for case in errors if not float(case[1]) < 1e-5]

    # An older core has no dot product, and must be told so, not crash.
    assert subprocess.run(["qemu-aarch64", "-cpu", "cortex-a53", program, "neon"]).returncode == 1
