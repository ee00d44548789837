"""`layershift serve`: from flags to settings."""

import typer

from ..core.errors import LayershiftError
from ..core.request import Sampling
from ..core.settings import Settings, split_list
from . import flags
from .habits import UsageError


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
    devices: flags.Devices = None,
    boundaries: flags.Boundaries = None,
    context: flags.Context = None,
    parallel: flags.Parallel = Settings.parallel,
    threads: flags.Threads = None,
    step_tokens: flags.StepTokens = Settings.step_tokens,
    cache_type: flags.CacheType = Settings.cache_type,
    kernels: flags.Kernels = Settings.kernels,
    temperature: flags.Temperature = Sampling.temperature,
    top_k: flags.TopK = Sampling.top_k,
    top_p: flags.TopP = Sampling.top_p,
    min_p: flags.MinP = Sampling.min_p,
    repeat_penalty: flags.RepeatPenalty = Sampling.repeat_penalty,
) -> None:
    """Serve the OpenAI API and the dashboard."""
    from .lifetime import listen, run

    source = invocation.get_parameter_source("model_flag")
    if model and source and source.name == "COMMANDLINE":
        raise UsageError(f"Name one model, not both {model!r} and {model_flag!r}.")
    try:
        settings = Settings(
            devices=",".join(devices) if devices else None,
            boundaries=boundaries,
            context=_unless_automatic(context),
            parallel=_unless_automatic(parallel) or Settings.parallel,
            threads=_unless_automatic(threads),
            step_tokens=step_tokens,
            cache_type=cache_type,
            kernels=kernels,
            alias=alias,
            cache_dir=cache_dir,
            chat_template_file=chat_template_file,
            sampling=Sampling(temperature, top_k, top_p, min_p, repeat_penalty),
        )
    except LayershiftError as error:
        raise UsageError(str(error)) from None
    with listen(host, port) as listener:
        run(
            model or model_flag,
            settings,
            listener,
            origins=split_list(cors_origins or ()),
            hosts=[host, *split_list(allowed_hosts or ())],
        )


def _unless_automatic(count: int | None) -> int | None:
    """llama.cpp's users write 0 or -1 to let the server choose."""
    return None if count in (0, -1) else count
