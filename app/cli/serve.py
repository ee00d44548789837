"""`layershift serve`."""

import typer

from ..core.settings import split_list
from . import flags
from .settings import api_keys_of, is_shared, key_of, model_of, settings_of
from .shared_flags import with_shared_flags


@with_shared_flags
def serve(
    invocation: typer.Context,
    alias: flags.Alias = None,
    chat_template_file: flags.ChatTemplateFile = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8080,
    cors_origins: flags.CorsOrigins = None,
    allowed_hosts: flags.AllowedHosts = None,
    api_keys: flags.ApiKeys = None,
    api_key_file: flags.ApiKeyFile = None,
    admin_key: flags.AdminKey = None,
    max_queue: flags.MaxQueue = 1024,
    drain_seconds: flags.DrainSeconds = 30,
    cache_scope: flags.CacheScope = "client",
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repeat_penalty: flags.RepeatPenalty = None,
    **_: object,
) -> None:
    """Serve the OpenAI API and the dashboard."""
    from .lifetime import Service, listen, run

    named, settings = model_of(invocation), settings_of(invocation)
    service = Service(
        host=host,
        origins=split_list(cors_origins or ()),
        allowed_hosts=split_list(allowed_hosts or ()),
        api_keys=api_keys_of(api_keys, api_key_file),
        admin_key=key_of("--admin-key", admin_key),
        shares_cache=is_shared(cache_scope),
        max_queue=max_queue,
        drain_seconds=drain_seconds,
    )
    with listen(host, port) as listener:
        run(named, settings, listener, service)
