import logging
import re
import sys
from functools import partial

import numpy as np
import pytest

from layershift.cli import doctor as command
from layershift.cli.main import main
from layershift.core.devices import Device
from layershift.kernels.cpu import library
from layershift.kernels.selftest import CASES
from layershift.shards import selftest
from layershift.shards.cpu import CpuBackend
from tests.cli.harness import failure, run
from tests.shards.nvml_stub import UNSUPPORTED, install_nvml

SOME_CASES = ["gate silu", "matmul Q4_K", "matmul Q5_K", "convolve"]


@pytest.fixture
def doctor(monkeypatch, capsys):
    """The command, in this process and on a few cases: its status, output and errors."""
    monkeypatch.setattr(command, "check_kernels", partial(selftest.check_kernels, cases=SOME_CASES))
    monkeypatch.setenv("COLUMNS", "100")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["layershift", "doctor", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return call


class DeviceHiddenStates:
    def __init__(self, rows):
        self.to_host = lambda: lambda: rows


class PretendGpu(CpuBackend):
    """A backend whose hidden states seem to be on a GPU. `spoil` may tamper with them."""

    def __init__(self, device, spoil=lambda rows: rows):
        super().__init__(device, 1, library.load())
        self.kernels, self.spoil = "pretend", spoil

    async def execute(self, runner, batch, hidden):
        return DeviceHiddenStates(self.spoil(await super().execute(runner, batch, hidden)))


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    backends = [PretendGpu(Device.parse(f"cuda:{number}")) for number in range(2)]
    links = {("cuda:0", "cuda:1"): "direct", ("cuda:1", "cuda:0"): "through the host"}
    monkeypatch.setattr(
        command, "find_devices", lambda typed: [backend.device for backend in backends]
    )
    monkeypatch.setattr(selftest, "make_backends", lambda devices, settings: backends)
    monkeypatch.setattr(selftest, "peer_links", lambda devices: links)
    return backends, install_nvml(tmp_path, monkeypatch).gpus


def test_the_cpu_passes_every_self_test():
    result = run("doctor", "--device", "cpu,cpu")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(rf"^cpu .*\d+% .* {library.load().instructions}", result.stdout, re.MULTILINE)
    assert "NVML: " in result.stdout
    assert result.stdout.count(f"cpu: {len(CASES)} of {len(CASES)} self-tests agree") == 1


def test_a_device_that_is_not_there_is_one_line():
    assert "cpu:99999" in failure(run("doctor", "--device", "cpu:99999"), 1)


def test_a_wrong_kernel_is_caught_and_named(doctor, monkeypatch):
    number = library.Library.type_number
    # Both types' blocks hold 256 values, so the wrong kernel reads within bounds.
    monkeypatch.setattr(
        library.Library,
        "type_number",
        lambda self, name: number(self, name.replace("Q5_K", "Q4_K")),
    )
    status, out, err = doctor("--device", "cpu")
    assert status == 1
    assert "cpu: 3 of 4 self-tests agree" in out and "  matmul Q5_K: " in out
    (line,) = err.splitlines()
    assert "differ from the reference on cpu," in line


def test_slower_kernels_come_with_their_reason(doctor, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    status, out, err = doctor("--device", "cpu")
    assert (status, err) == (0, "")
    assert re.search(r"^cpu .* reference", out, re.MULTILINE) and library.MISSING in out
    assert not logging.getLogger("layershift").handlers


def test_gpus_show_their_readings_and_links(doctor, gpus):
    _, stubs = gpus
    stubs[1].percent, stubs[1].memory_free, stubs[1].reasons = 97, 3 << 29, 0x44
    stubs[0].milliwatts = UNSUPPORTED
    status, out, err = doctor()
    assert (status, err) == (0, "")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert {
        "cuda:0 Card 0 0% 24.0/24.0 40°C - no pretend",
        "cuda:1 Card 1 97% 1.5/24.0 40°C 30/350 power, heat pretend",
        "NVML: driver 580.65",
        "cuda:1 to cuda:0: through the host",
        "cuda:1: 4 of 4 self-tests agree with the reference.",
    } <= set(lines)


def refuse(*_):
    raise RuntimeError("CUDA error: no kernel image\nFor debugging, consider")


@pytest.mark.parametrize(
    ("spoil", "finding"),
    [
        (lambda rows: rows * 1.05 if len(rows) <= 3 else rows, "off by"),  # only when decoding
        (lambda rows: rows * np.nan, "its results are not all numbers"),
        (refuse, "RuntimeError: CUDA error: no kernel image\n"),
    ],
)
def test_one_bad_gpu_does_not_hide_the_other(doctor, gpus, spoil, finding):
    backends, _ = gpus
    backends[0].spoil = spoil
    status, out, err = doctor()
    assert status == 1 and "on cuda:0," in err
    assert f"  gate silu: {finding}" in out
    assert "cuda:0: 0 of 4" in out and "cuda:1: 4 of 4" in out


def test_a_gpu_that_does_not_start_is_one_line(doctor, gpus):
    backends, _ = gpus
    backends[1].start = refuse
    status, _, err = doctor()
    (line,) = err.splitlines()
    assert status == 1 and "no kernel image" in line and "debugging" not in line
