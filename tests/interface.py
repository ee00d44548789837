"""Lists the names that users' programs rely on, by asking a running layershift.

It uses only public interfaces, so it runs against any release. With that release installed,

    python -m tests.interface > tests/data/release-COMMIT/interface.txt
"""

import asyncio
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

import layershift
from layershift import Engine, Tokenizer, expert_stores, plugins

MODEL = Path(__file__).parent / "data" / "qwen3moe.gguf"
COMMAND = [sys.executable, "-c", "from layershift.cli.main import main; main()"]
COMMANDS = ("serve", "plan", "chat", "bench", "convert", "doctor", "check-store")
FLAGS = (
    "--device cpu,cpu --boundaries 1 --draft ngram --expert-store disk --expert-cache 100K --jinja "
    "--metrics --no-mmap --no-warmup -cb --cont-batching -kvu --kv-unified -fa on -sm layer"
)
SETTINGS = (
    "devices context expert_options cpu_moe alias chat_template_file cache_dir snapshot_ram "
    "snapshot_disk draft draft_max boundaries tensor_split gpu_layers memory reserve ray "
    "node_timeout balance objective parallel threads step_tokens cache_type kernels expert_store "
    "expert_cache resize_timeout"
)
MEMBERS = {  # those that the docs name, of classes that have internal members too
    Engine: "open chat complete status resize set_budget balancer snapshots pin_snapshot "
    "delete_snapshot encode_chat",
    Tokenizer: "from_gguf encode decode piece __len__",
    expert_stores.ExpertModel: "keys nbytes read ranges fingerprint",
}
MESSAGES = [{"role": "user", "content": "one two one two one two"}]
SHORT = {"max_tokens": 3, "ignore_eos": True, "temperature": 0}
CALLS = [
    ("POST", "/v1/chat/completions", {"messages": MESSAGES, "logprobs": True, **SHORT}),
    ("POST", "/v1/completions", {"prompt": "one", "logprobs": 0, **SHORT}),
    ("POST", "/v1/messages", {"messages": MESSAGES, **SHORT}),
    ("POST", "/v1/messages/count_tokens", {"messages": MESSAGES}),
    ("POST", "/v1/responses", {"input": "one", "max_output_tokens": 3, **SHORT}),
    ("POST", "/tokenize", {"content": "one", "with_pieces": True}),
    ("POST", "/detokenize", {"tokens": [9]}),
    ("POST", "/apply-template", {"messages": MESSAGES}),
    ("POST", "/admin/snapshots", {"name": "pin", "prompt": "one two"}),
    ("GET", "/admin/snapshots", None),
    ("DELETE", "/admin/snapshots/pin", None),
    ("POST", "/admin/resize", {"boundaries": [2], "dry_run": True}),
    ("POST", "/admin/resize", {"boundaries": [2]}),
    ("PUT", "/admin/shards/0/budget", {"bytes": 0}),
    ("PUT", "/admin/balancer", {"enabled": False}),
    *(("GET", path, None) for path in ("/admin/shards", "/health", "/props", "/v1/models")),
    ("GET", "/no-such-route", None),
]
# Their keys are data, or come and go with the timing.
VARYING = re.compile(r"top_logprobs\.|\.requests\.|timings\.draft_n")


def paths(value, prefix):
    """The dotted path of each key in some JSON."""
    if isinstance(value, list):
        for item in value:
            yield from paths(item, prefix)
    for key, item in value.items() if isinstance(value, dict) else ():
        if not VARYING.search(path := f"{prefix}.{key}"):
            yield path
            yield from paths(item, path)


def run(*arguments, folder):
    environment = os.environ | {"COLUMNS": "300", "XDG_CACHE_HOME": folder}
    return subprocess.check_output([*COMMAND, *arguments], env=environment, text=True)


def commands(folder):
    for command in COMMANDS:
        for line in run(command, "--help", folder=folder).splitlines():
            spellings = re.match(r"[\s│*]*((?:-[-\w]+[\s,]+)*)", line)[1]
            yield from (f"flag {command} {flag}" for flag in re.findall(r"-[-\w]+", spellings))
    plan = run("plan", MODEL, "--json", "--draft", "ngram", folder=folder)
    yield from paths(json.loads(plan), "json plan")


async def server(folder):
    environment = os.environ | {"LAYERSHIFT_C": "512", "LAYERSHIFT_CACHE_DIR": folder}
    process = await asyncio.create_subprocess_exec(
        *(*COMMAND, "serve", MODEL, "--port", "0", *FLAGS.split()),
        stdout=subprocess.PIPE,
        env=environment,
    )
    try:
        while not (
            url := re.search(rb"Serving .* at (\S+)", line := await process.stdout.readline())
        ):
            assert line, "the server ended"
        async with aiohttp.ClientSession(url[1].decode()) as http:
            return [name async for name in routes(http)]
    finally:
        process.terminate()
        await process.communicate()


async def routes(http):
    for method, path, body in CALLS:
        async with http.request(method, path, json=body) as response:
            for name in paths(await response.json(), f"json {method} {path} {response.status} "):
                yield name
    async with http.ws_connect("/ws/chat") as socket:
        for message, last in ("one", "done"), ("/layers", "notice"), ("/nothing", "error"):
            await socket.send_json({"type": "message", "content": message, **SHORT})
            while (frame := await socket.receive_json())["type"] != last:
                assert frame["type"] == "token", frame
            for name in paths(frame, f"frame {last}"):
                yield name
    async with http.ws_connect("/ws/status") as socket:
        for name in paths(await socket.receive_json(), "frame status"):
            yield name
    async with http.get("/metrics") as response:
        for family in text_string_to_metric_families(await response.text()):
            for sample in family.samples if family.name.startswith("layershift_") else ():
                yield f"metric {sample.name} {','.join(sorted(sample.labels))}".strip()
    async with http.get("/openapi.json") as response:
        document = await response.json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"route {method.upper()} {path}")
            for shape in re.findall(r'schemas/(\w+)"', json.dumps(operation.get("requestBody"))):
                for field in document["components"]["schemas"][shape]["properties"]:
                    yield f"{route} takes {field}"


def signature(name, thing):
    """The name, and each parameter with its position."""
    yield f"python {name}"
    if inspect.isroutine(thing):
        for position, each in enumerate(inspect.signature(thing).parameters.values()):
            by_position = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
            by_name = each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)
            how = (
                f"{each.name if by_name else '_'} at {position if by_position else each.kind.name}"
            )
            yield f"python {name}({how})"  # a caller may pass it, whether or not it must
            if each.default is not each.empty:
                yield f"python {name}({how}, optional)"


def python_names():
    yield from (f"python layershift.{name}" for name in layershift.__all__)
    for kind, members in MEMBERS.items():
        for member in members.split():
            yield from signature(f"{kind.__name__}.{member}", getattr(kind, member))
    for module in plugins, expert_stores:
        for name in module.__all__:
            yield from signature(name, thing := getattr(module, name))
            is_open = (inspect.isclass(thing) or inspect.ismodule(thing)) and thing not in MEMBERS
            for member, value in vars(thing).items() if is_open else ():
                home = thing.__name__ if inspect.ismodule(thing) else thing.__module__
                is_own = getattr(value, "__module__", home) == home and not inspect.ismodule(value)
                if is_own and not member.startswith("_"):
                    yield from signature(f"{name}.{member}", value)


async def engine(folder):
    async with Engine.open(MODEL, cache_dir=folder) as opened:
        names = [f"setting {name}" for name in SETTINGS.split() if hasattr(opened.settings, name)]
        *_, last = [chunk async for chunk in opened.chat(MESSAGES, logprobs=1, **SHORT)]
    fields = {
        "chunk": (last, "text reasoning tool_calls tokens finish_reason stop usage"),
        "token": (last.tokens[0], "id logprob top"),
        "usage": (
            last.usage,
            "prompt_tokens cached_tokens completion_tokens reasoning_tokens "
            "prompt_ms completion_ms",
        ),
        "tokenizer": (Tokenizer.from_gguf(MODEL), "bos_id eos_id stop_ids"),
    }
    for kind, (value, own) in fields.items():
        names += [f"field {kind}.{name}" for name in own.split() if hasattr(value, name)]
    return names


async def interface():
    with tempfile.TemporaryDirectory() as folder:
        return {*commands(folder), *python_names(), *await server(folder), *await engine(folder)}


if __name__ == "__main__":
    print(*sorted(asyncio.run(interface())), sep="\n")
