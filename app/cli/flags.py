"""The flags, as types, so that commands can share them."""

from typing import Annotated, Any

import typer

from ..core.settings import CACHE_TYPES, KERNELS, OBJECTIVES, ROPE_SCALINGS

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


Model = Annotated[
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

ExpertStore = Annotated[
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

Draft = Annotated[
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
