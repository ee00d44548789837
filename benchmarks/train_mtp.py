"""Trains an MTP head for SmolLM2-135M on the model's own replies, and writes it as a side file.

    python -m benchmarks.train_mtp [--prompts 720] [--steps 1800] [--threads 1]

layershift writes the replies. The hidden states, the head and its acceptance all come from
transformers, so `benchmarks.mtp` finds the same acceptance only if the server wires the head alike.
"""

import argparse
import asyncio
import copy
import random
import time
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models import REPOSITORIES, model_file
from benchmarks.mtp import HEAD, HELD_OUT, MODEL, REPLY_TOKENS, TASKS, prompt_ids
from layershift import Engine
from layershift.model_io.atomic import atomically
from layershift.model_io.gguf_reader import GGUFFile

Q4_0, Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
TOPICS = (
    "gardening, volcanoes, chess, the moon, baking bread, electric cars, whales, libraries, jazz, "
    "running, databases, the Roman empire, photography, bees, saving money, vaccines, trains, "
    "rainforests, sleep, remote work, solar power, painting, earthquakes, coffee, robots, camping, "
    "democracy, the internet, dogs, learning Spanish, recycling, bridges, football, meditation, "
    "dinosaurs, job interviews, rivers, video games, nutrition, black holes, farming, poetry, "
    "passwords, swimming, ancient Egypt, online shopping, deserts, teamwork, airplanes, cats, "
    "inflation, museums, smartphones, glaciers, cooking pasta, public speaking, gravity, hiking, "
    "newspapers, machine learning, birds, hospitals, time management, the ocean, guitars, taxes, "
    "evolution, cycling, weather forecasts, friendship, cinema, batteries, castles, homework, "
    "social media, mountains, tea, elections, dancing, telescopes, horses, insurance, maps, "
    "spreadsheets, yoga, pirates, submarines, wind farms, architecture, advertising, bacteria, "
    "board games, sailing, moving house, compilers, forests, the stock market, chocolate"
)


class Example(NamedTuple):
    tokens: Tensor  # the prompt, then the reply
    states: Tensor  # after the final norm, for each token
    prompt: int  # its length


class Head(nn.Module):
    """One decoder layer on a projection of each token's embedding and the state before it."""

    def __init__(self, model: hf.LlamaForCausalLM) -> None:
        super().__init__()
        width, eps = model.config.hidden_size, model.config.rms_norm_eps
        self.enorm, self.hnorm, self.norm = (nn.RMSNorm(width, eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.layer = type(model.model.layers[0])(model.config, 0)
        self.rotary = copy.deepcopy(model.model.rotary_emb)

    def forward(self, embedded: Tensor, states: Tensor) -> Tensor:
        """Predict each token's state from the states before it."""
        previous = functional.pad(states[:, :-1], (0, 0, 1, 0))
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(previous)], -1)).float()
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        return self.norm(self.layer(x, position_embeddings=angles))  # causal, without a mask


async def write_replies(prompts: list[str], threads: int) -> list[tuple[list[int], list[int]]]:
    """Each prompt's tokens, and those of the model's greedy reply."""
    settings = {"devices": "cpu", "threads": threads, "parallel": 32, "context": 8192}
    path = model_file(f"{MODEL}:Q8_0")
    async with Engine.open(path, snapshot_disk=0, snapshot_ram=0, **settings) as engine:

        async def reply(prompt: list[int]) -> tuple[list[int], list[int]]:
            chunks = engine.complete(prompt, max_tokens=REPLY_TOKENS, temperature=0)
            return prompt, [token.id async for chunk in chunks for token in chunk.tokens]

        return await asyncio.gather(*(reply(prompt_ids(engine, prompt)) for prompt in prompts))


@torch.no_grad()
def make_example(model: hf.LlamaForCausalLM, prompt: list[int], reply: list[int]) -> Example:
    tokens = torch.tensor(prompt + reply)
    states = model.model(tokens[None], use_cache=False).last_hidden_state[0]
    return Example(tokens, states, len(prompt))


def train(head: Head, table: Tensor, examples: list[Example], steps: int) -> None:
    """Teach the head the model's next-token distribution, and its states for chained drafts.

    The softmax covers only the tokens that occur, which makes a step three times as fast.
    """
    seen = table[torch.cat([example.tokens for example in examples]).unique()].bfloat16()
    rms = torch.cat([example.states for example in examples[:64]]).float().square().mean(0).sqrt()
    head.norm.weight.data.copy_(rms)
    matrices, vectors = ([p for p in head.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.2}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, steps, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    batches: list[list[Example]] = []
    for step in range(steps):
        if not batches:
            order = random.sample(examples, len(examples))
            batches = [order[at : at + 4] for at in range(0, len(order), 4)]
        batch = batches.pop()
        tokens, states = (
            nn.utils.rnn.pad_sequence([example[field] for example in batch], batch_first=True)
            for field in (0, 1)
        )
        positions = torch.arange(tokens.shape[1])
        in_reply = torch.stack(
            [(positions >= e.prompt) & (positions < len(e.tokens)) for e in batch]
        )
        noisy = states.float() + 0.2 * rms * torch.randn(states.shape)
        with torch.autocast("cpu", torch.bfloat16):
            found, wanted = head(table[tokens], noisy)[in_reply], states[in_reply]
            taught = (1.5 * wanted @ seen.T).float().softmax(-1)  # sharpened, as drafts are greedy
            loss = functional.cross_entropy((found @ seen.T).float(), taught)
        loss = loss + 2 * functional.smooth_l1_loss(found.float() / rms, wanted.float() / rms)
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"Step {step}: loss {loss.item():.2f}", flush=True)


@torch.no_grad()
def acceptance(head: Head, table: Tensor, examples: list[Example]) -> tuple[float, float]:
    """How often the first draft token is right: at every position of the replies, and at those
    where a server drafts one token, since it skips the position after an accepted draft."""
    everywhere, visited = [], []
    output = torch.tensor(gguf.dequantize(gguf.quantize(table.numpy(), Q4_0), Q4_0))
    for tokens, states, prompt in examples:
        found = head(table[tokens][None], states.float()[None])[0, prompt:-1]
        is_right = ((found @ output.T).argmax(-1) == tokens[prompt + 1 :]).tolist()
        everywhere += is_right
        at = 0
        while at < len(is_right) - 1:
            visited.append(is_right[at])
            at += 1 + is_right[at]
    return sum(everywhere) / len(everywhere), sum(visited) / len(visited)


def write_side_file(head: Head, table: Tensor, path: Path) -> None:
    """Write the head under llama.cpp's names, as the block after the model's last.

    The output matrix is a fifth of so small a model, so the head gets a copy of it in 4 bits.
    """
    with GGUFFile.open(model_file(f"{MODEL}:Q8_0")) as file:
        keys = {key: value for key, value in file.metadata.items() if key.startswith("llama.")}
    block, attention, mlp = keys["llama.block_count"], head.layer.self_attn, head.layer.mlp
    keys |= {"llama.block_count": block + 1, "llama.nextn_predict_layers": 1}
    modules = {
        "nextn.enorm": head.enorm,
        "nextn.hnorm": head.hnorm,
        "nextn.eh_proj": head.eh_proj,
        "nextn.shared_head_norm": head.norm,
        "attn_norm": head.layer.input_layernorm,
        "attn_output": attention.o_proj,
        "ffn_norm": head.layer.post_attention_layernorm,
        **{f"attn_{name}": getattr(attention, f"{name}_proj") for name in "qkv"},
        **{f"ffn_{name}": getattr(mlp, f"{name}_proj") for name in ("gate", "up", "down")},
    }
    with atomically(path) as draft:
        writer = gguf.GGUFWriter(draft, "llama")
        for key, value in keys.items():
            (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(key, value)
        for name, module in modules.items():
            weight, full_name = module.weight.detach(), f"blk.{block}.{name}.weight"
            if name in ("attn_q", "attn_k"):  # GGUF's llama rotates neighbours, not halves
                halves = weight.unflatten(0, (-1, 2, attention.head_dim // 2))
                weight = halves.transpose(1, 2).flatten(0, 2)
            if weight.ndim == 1:
                writer.add_tensor(full_name, weight.numpy())
            else:
                writer.add_tensor(full_name, gguf.quantize(weight.numpy(), Q8_0), raw_dtype=Q8_0)
        output = gguf.quantize(table.numpy(), Q4_0)
        writer.add_tensor(f"blk.{block}.nextn.shared_head_head.weight", output, raw_dtype=Q4_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=720)
    parser.add_argument("--held-out", type=int, default=len(HELD_OUT))
    parser.add_argument("--steps", type=int, default=1800)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--output", type=Path, default=HEAD)
    given, started = parser.parse_args(), time.process_time()

    def report(done: str) -> None:
        print(f"{done}, after {time.process_time() - started:.0f} s of CPU time.", flush=True)

    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(given.threads)
    tasks = [task.format(topic) for topic in TOPICS.split(", ") for task in TASKS]
    prompts = random.sample(tasks, given.prompts)
    replies = asyncio.run(write_replies(HELD_OUT[: given.held_out] + prompts, given.threads))
    report(f"The model wrote {sum(len(reply) for _, reply in replies)} tokens")
    model = hf.AutoModelForCausalLM.from_pretrained(REPOSITORIES[MODEL], dtype=torch.bfloat16)
    examples = [make_example(model, *pair) for pair in replies]
    report("Their hidden states are computed")
    head, table = Head(model), model.get_input_embeddings().weight.detach().float()
    train(head, table, examples[given.held_out :], given.steps)
    write_side_file(head, table, given.output)
    report(f"The head is in {given.output}")
    everywhere, visited = acceptance(head, table, examples[: given.held_out])
    print(f"First-position acceptance on {given.held_out} held-out prompts: {everywhere:.1%} at")
    print(f"every position, and {visited:.1%} where a server drafts one token at a time.")


if __name__ == "__main__":
    main()
