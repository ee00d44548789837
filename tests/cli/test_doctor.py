import getpass
import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from layershift.cli.main import main
from layershift.core.devices import CheckedDevice, Device
from layershift.kernels.cpu import library
from layershift.kernels.selftest import CASES
from layershift.shards import report
from layershift.shards.cpu import CpuBackend
from layershift.shards.cuda import runtime
from layershift.shards.cuda.kernel_record import KernelRecord
from tests.cli.harness import failure, run
from tests.shards.cuda.simulated import Gpu, simulate
from tests.shards.nvml_stub import UNSUPPORTED, install_nvml

SOME_CASES = ["gate silu", "matmul Q4_K", "matmul Q5_K", "convolve"]


@pytest.fixture
def doctor(monkeypatch, capsys):
    """The command, in this process and on a few cases: its status, output and errors."""
    monkeypatch.setattr(report, "CASES", SOME_CASES)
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
    checked = [CheckedDevice(backend.device, capability="8.6") for backend in backends]
    monkeypatch.setattr(report, "check_listed", lambda typed: checked)
    monkeypatch.setattr(
        report, "make_backends", lambda one, *_, **__: [backends[one[0].numbers[0]]]
    )
    monkeypatch.setattr(runtime, "gpu_description", lambda gpu: {"uuid": str(gpu)})
    monkeypatch.setattr(report, "peer_links", lambda devices: links)
    return backends, install_nvml(tmp_path, monkeypatch).gpus


def test_the_cpu_passes_every_self_test():
    result = run("doctor", "--device", "cpu,cpu")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(rf"^cpu .*\d+% .* {library.load().instructions}", result.stdout, re.MULTILINE)
    assert "NVML: " in result.stdout
    assert result.stdout.count(f"cpu: {len(CASES)} of {len(CASES)} self-tests agree") == 1


@pytest.mark.parametrize(
    ("device", "said"),
    [("cpu:99999", "the usable cores are"), ("attic/cuda:0", "it is on another machine")],
)
def test_a_device_that_is_not_there_is_explained(doctor, device, said):
    status, out, err = doctor("--device", device)
    assert status == 1 and f"{device} cannot be used: {said}" in out
    assert err == f"layershift: {device} cannot be used. The report says why.\n"


def test_a_name_that_is_no_device_is_one_line():
    assert "which is no device" in failure(run("doctor", "--device", "tpu"), 1)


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


def test_a_gpu_that_does_not_start_does_not_hide_the_other(doctor, gpus):
    backends, _ = gpus
    backends[0].start = refuse
    status, out, _ = doctor()
    assert status == 1 and "no kernel image" in out and "debugging" not in out
    assert "cuda:1: 4 of 4" in out


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_json_tells_an_unusable_gpu_from_a_good_one(doctor, tmp_path, monkeypatch):
    install_nvml(tmp_path, monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with simulate(Gpu(), Gpu(), kernels="quick"):
        runtime.cuda.properties[0].major, runtime.cuda.properties[0].minor = 6, 1
        status, out, _ = doctor("--json")
        _, text, _ = doctor("--device", "cuda:0")
    found = strict_json(out)
    pascal, good, cpu = found["devices"]
    assert (status, found["ok"], found["fatal"], found["links"]) == (1, False, None, [])
    assert all(found["versions"].values())
    assert (found["versions"]["driver"], found["versions"]["cuda"]) == ("580.65", "13.0")
    assert (pascal["name"], pascal["capability"], pascal["nvidia_smi_index"]) == (
        "Card 0",
        "6.1",
        1,
    )
    assert pascal["problem"]["remedy"].endswith("/cu126") and not pascal["self_tests"]
    assert (good["problem"], good["kernels"], good["temperature"]) == (None, "triton", 40)
    for device in good, cpu:
        assert [test["case"] for test in device["self_tests"] if test["passed"]] == SOME_CASES
    assert "cuda:0 (GPU 1 in nvidia-smi): compute capability 6.1" in text
    assert pascal["problem"]["remedy"] in text


def test_it_reports_what_a_server_found_at_its_start(doctor, gpus, tmp_path):
    record = KernelRecord(tmp_path / "kernels", 1)
    record.note("norm: triton", None)
    record.note("matmul: cuBLAS", "is off by 1.0e+00")
    record.findings.microseconds["matmul"] = {"tiles of 64": 12.5, "tiles of 128": 11.0}
    record.save()
    _, out, _ = doctor("--json", "--cache-dir", str(tmp_path))
    first, second = (device["earlier_starts"] for device in strict_json(out)["devices"])
    assert first == {"passed": 0, "failed": {}, "microseconds": {}}
    assert second["passed"] == 1 and second["microseconds"]["matmul"]["tiles of 64"] == 12.5
    assert "matmul: cuBLAS: is off by" in doctor("--cache-dir", str(tmp_path))[1]


def test_json_stays_valid_and_anonymous_when_kernels_fail(doctor, gpus, monkeypatch):
    def fail_to_compile(rows):
        print("ptxas fatal")
        raise OSError(f"Cannot write {Path.home()}/.triton or /tmp/cache_{getpass.getuser()}/a")

    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    backends, _ = gpus
    backends[0].spoil, backends[1].spoil = fail_to_compile, lambda rows: rows * np.nan
    status, out, _ = doctor("--json")
    first, second = (device["self_tests"][0] for device in strict_json(out)["devices"])
    assert status == 1 and "ada" not in out
    assert first["finding"] == "OSError: Cannot write ~/.triton or /tmp/cache_USER/a"
    assert (second["passed"], second["error"]) == (False, None)


def test_json_is_printed_even_when_a_gpu_ends_the_process():
    script = """
from layershift.cli.main import main
from layershift.shards.cpu import CpuBackend
from layershift.shards.cuda import runtime
def fault(*_):
    runtime.exit_on_gpu_failure(0, RuntimeError("CUDA error: misaligned address"))
CpuBackend.execute = fault
main()
"""
    command = [sys.executable, "-c", script, "doctor", "--json", "--device", "cpu"]
    ended = subprocess.run(command, capture_output=True, text=True)
    found = strict_json(ended.stdout)
    assert (ended.returncode, found["ok"]) == (1, False)
    assert found["fatal"].startswith(f"Testing {next(iter(CASES))} on cpu: cuda:0 failed")
