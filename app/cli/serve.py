"""`layershift serve`."""

import typer

from ..core.request import Sampling
from ..core.settings import Settings, split_list
from . import flags
from .settings import key_of, model_of, settings_of


def serve(
    invocation: typer.Context,
    model: flags.Model = None,
    model_flag: flags.ModelFlag = None,
    alias: flags.Alias = None,
    cache_dir: flags.CacheDir = None,
    chat_template_file: flags.ChatTemplateFile = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8080,
    cors_origins: flags.CorsOrigins = None,
    allowed_hosts: flags.AllowedHosts = None,
    api_key: flags.ApiKey = None,
    admin_key: flags.AdminKey = None,
    max_queue: flags.MaxQueue = 1024,
    drain_seconds: flags.DrainSeconds = 30,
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
    expert_store: flags.ExpertStore = Settings.expert_store,
    expert_cache: flags.ExpertCache = None,
    expert_options: flags.ExpertOptions = None,
    cpu_moe: flags.CpuMoe = None,
    all_cpu_moe: flags.AllCpuMoe = False,
    draft: flags.Draft = None,
    draft_max: flags.DraftMax = Settings.draft_max,
    snapshot_ram: flags.SnapshotRam = None,
    snapshot_disk: flags.SnapshotDisk = None,
    temperature: flags.Temperature = Sampling.temperature,
    top_k: flags.TopK = Sampling.top_k,
    top_p: flags.TopP = Sampling.top_p,
    min_p: flags.MinP = Sampling.min_p,
    repeat_penalty: flags.RepeatPenalty = Sampling.repeat_penalty,
) -> None:
    """Serve the OpenAI API and the dashboard."""
    from .lifetime import Service, listen, run

    named, settings = model_of(invocation), settings_of(invocation)
    service = Service(
        host=host,
        origins=split_list(cors_origins or ()),
        allowed_hosts=split_list(allowed_hosts or ()),
        api_key=key_of("--api-key", api_key),
        admin_key=key_of("--admin-key", admin_key),
        max_queue=max_queue,
        drain_seconds=drain_seconds,
    )
    with listen(host, port) as listener:
        run(named, settings, listener, service)
