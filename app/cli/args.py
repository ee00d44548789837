"""The flags, as types, so that commands can share them.

The flags that say what to load and where, which `serve` and `plan` both take.

From flags as they were typed to what a command needs: a model, settings, keys and URLs.
"""

import csv
import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.config import ALL_LAYERS, CACHE_TYPES, KERNELS, OBJECTIVES, ROPE_SCALINGS, Settings
from ..core.errors import LayershiftError, SettingError
from ..core.request import Sampling
from .llama_cpp_flags import ON, ON_OFF, UsageError

MODEL, NETWORK, PLACEMENT, ROPE = "Model", "Network", "Placement", "Longer sequences"
EXPERTS, SNAPSHOTS = "Experts", "Snapshots"
SAMPLING = "Defaults for requests, in place of the model's"


def flag(spellings: str, metavar: str, panel: str, help: str, *others: str, **limits: Any) -> Any:
    """An option that LAYERSHIFT_<FLAG> also sets, in any of its spellings, and then `others`."""
    names = spellings.split()
    variables = ["LAYERSHIFT_" + name.lstrip("-").replace("-", "_").upper() for name in names]
    return typer.Option(
        *names,
        metavar=metavar,
        help=help,
        rich_help_panel=panel,
        envvar=[*variables, *others],
        show_envvar=False,
        **limits,
    )


ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="A GGUF file, org/repo or org/repo:QUANT on the Hugging Face hub, or a folder of "
        "safetensors. Default: SmolLM2-135M-Instruct.",
    ),
]
ModelFlag = Annotated[
    str | None,
    flag("--model -m --hf-repo -hf", "MODEL", MODEL, "Another way to name the model."),
]
Alias = Annotated[str | None, flag("--alias -a", "NAME", MODEL, "The model's name in the API.")]
CacheDir = Annotated[
    str | None,
    flag(
        "--cache-dir",
        "DIR",
        MODEL,
        "Where conversions and snapshots live. Default: ~/.cache/layershift.",
    ),
]
ChatTemplateFile = Annotated[
    str | None,
    flag("--chat-template-file", "FILE", MODEL, "A Jinja template in place of the model's."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]

Host = Annotated[str, flag("--host", "HOST", NETWORK, "The address to listen on.")]
Port = Annotated[int, flag("--port", "N", NETWORK, "0 takes any free port.", min=0, max=65535)]
CorsOrigins = Annotated[
    list[str] | None,
    flag("--cors-origin", "URL", NETWORK, "Another page that may call the server. Repeatable."),
]
AllowedHosts = Annotated[
    list[str] | None,
    flag("--allowed-host", "NAME", NETWORK, "Another name to answer to on loopback. Repeatable."),
]
ApiKeys = Annotated[
    str | None,
    flag("--api-key", "KEYS", NETWORK, "Keys for clients, separated by commas.", "LLAMA_API_KEY"),
]
ApiKeyFile = Annotated[
    str | None,
    flag("--api-key-file", "FILE", NETWORK, "More keys, one a line.", "LLAMA_ARG_API_KEY_FILE"),
]
CacheScope = Annotated[
    str,
    flag("--cache-scope", "client|shared", SNAPSHOTS, "shared lets clients reuse each other's KV."),
]
AdminKey = Annotated[
    str | None, flag("--admin-key", "KEY", NETWORK, "The key for /admin. Default: the API key.")
]
MaxQueue = Annotated[
    int, flag("--max-queue", "N", NETWORK, "Sequences that may wait; more get 429.", min=0)
]
DrainSeconds = Annotated[
    float,
    flag("--drain-timeout", "SECONDS", NETWORK, "How long replies may run after SIGTERM.", min=0),
]

Devices = Annotated[
    list[str] | None,
    flag("--device -dev", "LIST", PLACEMENT, "The shards, in order, such as cuda:0,cuda:1,cpu."),
]
Boundaries = Annotated[
    str | None,
    flag("--boundaries", "LIST", PLACEMENT, "Each shard's exclusive end layer, such as 10,30."),
]
TensorSplit = Annotated[
    str | None, flag("--tensor-split -ts", "LIST", PLACEMENT, "Shares of the layers, such as 3,1.")
]
GpuLayers = Annotated[
    str | None,
    flag("--gpu-layers --n-gpu-layers -ngl", "N", PLACEMENT, "Layers on GPUs; all: what fits."),
]
Memory = Annotated[
    str | None,
    flag("--memory", "LIST", PLACEMENT, "The most to use, such as cuda:0=20G,cpu=8G."),
]
Reserve = Annotated[
    str | None, flag("--reserve", "LIST", PLACEMENT, "What to leave free, such as cuda:1=4G.")
]
Balance = Annotated[
    str | None,
    flag(
        "--balance", "on|off", PLACEMENT, "Move layers unasked. Default: on, unless placed by hand."
    ),
]
Objective = Annotated[
    str, flag("--objective", "|".join(OBJECTIVES), PLACEMENT, "auto follows the traffic.")
]
Context = Annotated[
    int | None,
    flag("--ctx-size -c", "N", PLACEMENT, "Tokens in the whole KV pool. Default: automatic."),
]
Parallel = Annotated[int, flag("--parallel -np", "N", PLACEMENT, "Sequences at once.")]
Threads = Annotated[
    int | None, flag("--threads -t", "N", PLACEMENT, "CPU threads. Default: automatic.")
]
StepTokens = Annotated[
    int, flag("--step-tokens --ubatch-size -ub", "N", PLACEMENT, "The most tokens in one step.")
]
CacheType = Annotated[
    str, flag("--cache-type", "|".join(CACHE_TYPES), PLACEMENT, "Precision of the KV cache.")
]
Kernels = Annotated[
    str, flag("--kernels", "|".join(KERNELS), PLACEMENT, "reference is plain float32 torch.")
]
Ray = Annotated[
    str | None,
    flag(
        "--ray",
        "ADDRESS",
        PLACEMENT,
        "A Ray cluster, whose devices --device may name as NODE/cuda:0.",
    ),
]
NodeTimeout = Annotated[
    float,
    flag(
        "--node-timeout",
        "SECONDS",
        PLACEMENT,
        "How long a node may be silent before its layers go elsewhere.",
    ),
]

RopeScaling = Annotated[
    str | None, flag("--rope-scaling", "|".join(ROPE_SCALINGS), ROPE, "Default: the model's.")
]
RopeScale = Annotated[
    float | None, flag("--rope-scale", "X", ROPE, "Stretch the rope over X times as many tokens.")
]
RopeFreqBase = Annotated[
    float | None, flag("--rope-freq-base", "X", ROPE, "The rope's base. Default: the model's.")
]
YarnOrigCtx = Annotated[
    int | None,
    flag("--yarn-orig-ctx", "N", ROPE, "The length before stretching. Default: the model's."),
]

ExpertStoreFlag = Annotated[
    str,
    flag(
        "--expert-store",
        "NAME|URL",
        EXPERTS,
        "Where experts come from: resident, host, disk, a plug-in, or a URL of the same GGUF. "
        "auto takes the fastest that fits.",
    ),
]
ExpertCache = Annotated[
    str | None,
    flag("--expert-cache", "SIZE", EXPERTS, "Memory for a store's experts. Default: what fits."),
]
ExpertOptions = Annotated[
    list[str] | None,
    flag("--expert-option", "KEY=VALUE", EXPERTS, "An option of the store. Repeatable."),
]
CpuMoe = Annotated[
    int | None,
    flag("--n-cpu-moe -ncmoe", "N", EXPERTS, "Keep the first N layers' experts on the host."),
]
AllCpuMoe = Annotated[bool, flag("--cpu-moe -cmoe", "", EXPERTS, "Keep all experts on the host.")]

DraftFlag = Annotated[
    str | None,
    flag(
        "--draft --model-draft -md",
        "MODEL|ngram",
        MODEL,
        "Guess tokens with a DFlash draft, a small model of the same vocabulary, or ngram.",
    ),
]
DraftMax = Annotated[int, flag("--draft-max", "N", MODEL, "The most tokens to guess at a time.")]

SnapshotRam = Annotated[
    str | None,
    flag(
        "--snapshot-ram",
        "SIZE",
        SNAPSHOTS,
        "Host memory for them; 0: none. Default: a quarter of what is free, at most 8G.",
    ),
]
SnapshotDisk = Annotated[
    str | None,
    flag("--snapshot-disk", "SIZE", SNAPSHOTS, "Disk space for them; 0: none. Default: 10G."),
]

Temperature = Annotated[
    float | None, flag("--temp --temperature", "X", SAMPLING, "0 takes the likeliest token.", min=0)
]
TopK = Annotated[
    int | None, flag("--top-k", "N", SAMPLING, "Keep the N likeliest; 0 keeps all.", min=-1)
]
TopP = Annotated[
    float | None, flag("--top-p", "X", SAMPLING, "Keep this much of the probability.", min=0, max=1)
]
MinP = Annotated[
    float | None,
    flag("--min-p", "X", SAMPLING, "Drop tokens under X times the best.", min=0, max=1),
]
RepeatPenalty = Annotated[
    float | None, flag("--repeat-penalty", "X", SAMPLING, "1 turns it off.", min=0.01, max=100)
]


def _shared(
    invocation: typer.Context,
    model: ModelArgument = None,
    model_flag: ModelFlag = None,
    cache_dir: CacheDir = None,
    devices: Devices = None,
    boundaries: Boundaries = None,
    tensor_split: TensorSplit = None,
    gpu_layers: GpuLayers = None,
    memory: Memory = None,
    reserve: Reserve = None,
    objective: Objective = Settings.objective,
    balance: Balance = None,
    context: Context = None,
    parallel: Parallel = Settings.parallel,
    threads: Threads = None,
    step_tokens: StepTokens = Settings.step_tokens,
    cache_type: CacheType = Settings.cache_type,
    kernels: Kernels = Settings.kernels,
    rope_scaling: RopeScaling = None,
    rope_scale: RopeScale = None,
    rope_freq_base: RopeFreqBase = None,
    yarn_orig_ctx: YarnOrigCtx = None,
    ray: Ray = None,
    node_timeout: NodeTimeout = Settings.node_timeout,
    expert_store: ExpertStoreFlag = Settings.expert_store,
    expert_cache: ExpertCache = None,
    expert_options: ExpertOptions = None,
    cpu_moe: CpuMoe = None,
    all_cpu_moe: AllCpuMoe = False,
    draft: DraftFlag = None,
    draft_max: DraftMax = Settings.draft_max,
    snapshot_ram: SnapshotRam = None,
    snapshot_disk: SnapshotDisk = None,
) -> None:
    """Only its signature counts. `model_of` and `settings_of` read the values."""


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's flags from its signature, so these take the place of its `**_`."""
    *own, _ = inspect.signature(command).parameters.values()
    merged = inspect.signature(_shared).parameters | {each.name: each for each in own}
    command.__signature__ = inspect.Signature(list(merged.values()))  # type: ignore[attr-defined]
    return command


def model_of(invocation: typer.Context) -> str | None:
    model, flagged = invocation.params["model"], invocation.params["model_flag"]
    source = invocation.get_parameter_source("model_flag")
    if model and source and source.name == "COMMANDLINE":
        raise UsageError(f"Name one model, not both {model!r} and {flagged!r}.")
    return model or flagged  # type: ignore[no-any-return]


def settings_of(invocation: typer.Context) -> Settings:
    """A parameter that is named as a field of `Settings` or `Sampling` sets that field."""
    given = dict(invocation.params)
    try:
        given["devices"] = ",".join(given["devices"] or ()) or None
        given["gpu_layers"] = _gpu_layers(given["gpu_layers"])
        given["balance"] = _switch("--balance", given.get("balance") or "auto")
        given["expert_options"] = expert_options_of(given["expert_options"])
        if given["all_cpu_moe"]:
            given["cpu_moe"] = ALL_LAYERS
        for name in ("context", "parallel", "threads", "rope_freq_base", "yarn_orig_ctx"):
            if given[name] in (0, -1):  # how llama.cpp's users let the server choose
                del given[name]
        sampling = {
            name: value for name, value in _own(Sampling, given).items() if value is not None
        }
        Sampling(**sampling)  # a bad value is refused now, and not once the model has loaded
        return Settings(**_own(Settings, given), sampling=sampling)
    except LayershiftError as error:
        raise UsageError(str(error)) from None


def key_of(flag: str, typed: str | None) -> str | None:
    """An empty one is most likely an unset shell variable, and must not open the server."""
    if typed is None:
        return None
    if not (typed.strip() and typed.strip().isprintable()):
        raise UsageError(f"{flag} takes one line of printable text, and not an empty one.")
    return typed.strip()


def api_keys_of(typed: str | None, file: str | None) -> list[str]:
    """The keys of `--api-key` and `--api-key-file`, in llama-server's forms. Either must give at
    least one, so that a slip never opens the server."""
    keys = []
    if typed is not None:
        (listed,) = csv.reader([key_of("--api-key", typed) or ""], skipinitialspace=True)
        keys += _some_keys("--api-key", listed)
    if file is not None:
        try:
            lines = Path(file).expanduser().read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise UsageError(f"--api-key-file {file} cannot be read: {cause}. Check it.") from None
        uncommented = [line for line in lines if not line.lstrip().startswith("#")]
        keys += _some_keys("--api-key-file", uncommented)
    return keys


def _some_keys(flag: str, items: list[str]) -> list[str]:
    if not (keys := [key_of(flag, item) or "" for item in items if item.strip()]):
        raise UsageError(f"{flag} holds no key. Give one, or leave the flag out.")
    return keys


def is_shared(cache_scope: str) -> bool:
    if (word := cache_scope.strip().lower()) not in ("client", "shared"):
        raise UsageError(f"--cache-scope takes client or shared, not {cache_scope!r:.60}.")
    return word == "shared"


def url_of(typed: str) -> str:
    """A server's root, also from "host:8080" or its /v1."""
    url = typed.strip().rstrip("/").removesuffix("/v1")
    return url if "://" in url else f"http://{url}"


def expert_options_of(typed: Iterable[str] | None) -> dict[str, str]:
    options = {}
    for item in typed or ():
        key, equals, value = item.partition("=")
        if not (equals and key.strip()):  # not quoted, as it may be a secret
            raise UsageError("--expert-option takes KEY=VALUE, such as threads=8.")
        options[key.strip()] = value.strip()
    return options


def _own(kind: type[Settings | Sampling], given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _gpu_layers(typed: str | None) -> int | None:
    if typed is None or typed.strip().lower() in ("all", "auto", "max"):
        return None
    try:
        return int(typed)
    except ValueError:
        raise SettingError(f"-ngl takes a number of layers, or all; got {typed!r}.") from None


def _switch(flag: str, typed: str) -> bool | None:
    if (word := typed.strip().lower()) not in ON_OFF:
        raise SettingError(f"{flag} takes on or off, not {typed!r}.")
    return None if word == "auto" else word in ON
