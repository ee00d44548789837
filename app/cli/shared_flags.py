"""The flags that say what to load and where, which `serve` and `plan` both take."""

import inspect
from collections.abc import Callable

import typer

from ..core.settings import Settings
from . import flags


def _shared(
    invocation: typer.Context,
    model: flags.Model = None,
    model_flag: flags.ModelFlag = None,
    cache_dir: flags.CacheDir = None,
    devices: flags.Devices = None,
    boundaries: flags.Boundaries = None,
    tensor_split: flags.TensorSplit = None,
    gpu_layers: flags.GpuLayers = None,
    memory: flags.Memory = None,
    reserve: flags.Reserve = None,
    objective: flags.Objective = Settings.objective,
    balance: flags.Balance = None,
    context: flags.Context = None,
    parallel: flags.Parallel = Settings.parallel,
    threads: flags.Threads = None,
    step_tokens: flags.StepTokens = Settings.step_tokens,
    cache_type: flags.CacheType = Settings.cache_type,
    kernels: flags.Kernels = Settings.kernels,
    rope_scaling: flags.RopeScaling = None,
    rope_scale: flags.RopeScale = None,
    rope_freq_base: flags.RopeFreqBase = None,
    yarn_orig_ctx: flags.YarnOrigCtx = None,
    ray: flags.Ray = None,
    node_timeout: flags.NodeTimeout = Settings.node_timeout,
    expert_store: flags.ExpertStore = Settings.expert_store,
    expert_cache: flags.ExpertCache = None,
    expert_options: flags.ExpertOptions = None,
    cpu_moe: flags.CpuMoe = None,
    all_cpu_moe: flags.AllCpuMoe = False,
    draft: flags.Draft = None,
    draft_max: flags.DraftMax = Settings.draft_max,
    snapshot_ram: flags.SnapshotRam = None,
    snapshot_disk: flags.SnapshotDisk = None,
) -> None:
    """Only its signature counts. `model_of` and `settings_of` read the values."""


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's flags from its signature, so these take the place of its `**_`."""
    *own, _ = inspect.signature(command).parameters.values()
    merged = inspect.signature(_shared).parameters | {each.name: each for each in own}
    command.__signature__ = inspect.Signature(list(merged.values()))  # type: ignore[attr-defined]
    return command
