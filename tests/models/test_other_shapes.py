"""The contract again, on fixtures of other shapes, so that no size is assumed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import DATA


@pytest.mark.slow
def test_the_contract_holds_for_the_second_set(llama_cpp, tmp_path):
    folder, source = tmp_path / "second-set", llama_cpp.parents[1] / "source"
    make = [DATA / "make_fixtures.py", source, llama_cpp, folder, "--variant", "b"]
    subprocess.run([sys.executable, *make], check=True)
    contract = Path(__file__).with_name("test_contract.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", contract, "-q", "-m", "not slow", "-k", folder.name],
        env=os.environ | {"LAYERSHIFT_TEST_FIXTURES": str(folder)},
    )
    assert done.returncode == 0  # it is 5 if nothing ran
