"""The cost of steering in vLLM: our time on the host for each step and, wherever vLLM is installed,
the throughput of `vllm bench serve` with every request steered, beside stock vLLM's.

Each request is a chat with a system message and an earlier turn, so the default shifts positions.
"""

import contextlib
import functools
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from importlib import util
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import harness
import numpy as np
import torch
from models import SHAPES
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, PreTrainedTokenizerFast

from lapa2_ext.attention.formula import Column
from lapa2_ext.attention.layers import LayerSteering
from lapa2_ext.attention.rotation import Frequencies, Rotation
from lapa2_ext.control.rule_gain import OPENING, Gain, is_shifted
from lapa2_ext.control.schedules import RuleGain
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.ops import backends, kernels, triton_backend
from lapa2_ext.serving import biases
from lapa2_ext.serving.planner import Planner
from lapa2_ext.serving.steps import Layer

REQUESTS, LAYERS = 256, 32
# The model's shape, the requests, and the tokens of a prompt and of a reply.
SETTINGS, QUICK = ("Llama-3-8B", 512, 512, 256), ("tiny", 4, 32, 4)
MARKERS = ["<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for x in messages %}<|im_start|>{{ x.role }}\n{{ x.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]


@contextlib.contextmanager
def without_launches() -> Iterator[None]:
    """On a CPU: the calls take a GPU's way, up to the launches, and stop there."""

    class Idle:
        def __getitem__(self, grid: object) -> Callable[..., None]:
            return lambda *tensors, **arguments: None

    idle = SimpleNamespace(attend=Idle(), merge=Idle())
    with (
        patch.object(backends, "kernel_for", lambda x: kernels if x.is_decode else triton_backend),
        patch.object(kernels, "launcher", functools.partial(kernels.launcher, op=lambda *_: None)),
        patch.object(triton_backend, "module", lambda: idle),
        patch.object(triton_backend, "target", lambda _: triton_backend.Target(396, (9, 0))),
    ):
        yield


def host_time(device: str, prefills: int) -> dict[str, float]:
    """In milliseconds, for a step under the default that no graph replays. A CPU has to compute
    what a GPU's host only enqueues, so there the heads are tiny and the prefills short."""
    heads, kv_heads, size, chunk = (32, 8, 128, 512) if device == "cuda" else (1, 1, 2, 32)
    spans = [TokenSpan(range(9), RuleGain(), gain=Gain(OPENING, shift=50))]
    rows = np.zeros((REQUESTS, biases.MAX_SPANS, len(Column)), np.float32)
    rows[:, : len(spans)] = biases.rows_of(spans, 100)
    counts = [1] * (REQUESTS - prefills) + [chunk] * prefills
    starts, lengths = np.cumsum([0, *counts]), np.full(REQUESTS, 601)
    with torch.device(device):
        tensors = (
            torch.full((starts[-1],), 600),
            torch.tensor(starts, dtype=torch.int32),
            torch.full((REQUESTS,), 601, dtype=torch.int32),
            torch.zeros(REQUESTS, 64, dtype=torch.int32),
        )
        q, out = torch.zeros(2, starts[-1], heads, size, dtype=torch.bfloat16)
        cache, column = q.new_zeros(1, kv_heads, 16, 2 * size), torch.arange(size)
        (rotary := torch.nn.Module()).register_buffer("inv_freq", torch.ones(size // 2))
    rotation = Rotation(
        Frequencies(rotary, "inv_freq"), column // 2, column ^ 1, column % 2 * 2 - 1
    )
    layers = [
        Layer(heads, LayerSteering(rotation if is_shifted(x, LAYERS) else None, False))
        for x in range(LAYERS)
    ]
    planner = Planner(REQUESTS, 1, False, True, torch.device(device))

    def lap() -> tuple[float, float]:
        if device == "cuda":
            torch.cuda.synchronize()
        begin = time.perf_counter()
        step = planner.plan(rows.copy(), starts, max(counts), *tensors, lengths)
        planned = time.perf_counter()
        for layer in layers:
            step.run_layer(q, *cache.chunk(2, dim=3), out, layer)
        return planned - begin, time.perf_counter() - begin

    with (
        torch.inference_mode(),
        without_launches() if device == "cpu" else contextlib.nullcontext(),
    ):
        medians = np.median([lap() for _ in range(100)], axis=0) * 1e3
    return {"ms to plan": float(medians[0]), "ms on the host": float(medians[1])}


def save_model(shape: str, folder: str) -> None:
    """With no weights: vLLM makes random ones. Each letter is a token."""
    config = AutoConfig.for_model(**SHAPES[shape], architectures=["LlamaForCausalLM"])
    names = [*MARKERS, *ByteLevel.alphabet()]
    names += map("t{}".format, range(len(names), config.vocab_size))
    letters = Tokenizer(BPE({name: token for token, name in enumerate(names)}, merges=[]))
    letters.pre_tokenizer, letters.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    letters.add_special_tokens(MARKERS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
            return
        time.sleep(1)
    raise SystemExit("the server did not start")


def throughput(folder: str, is_steered: bool, cache: str, device: str, sizes: list[int]) -> float:
    """Output tokens a second, after a warm-up."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--host", "127.0.0.1", "--port", str(free.getsockname()[1])]
    serve = [
        *([sys.executable, "-m", "lapa2_ext"] if is_steered else VLLM),
        "serve",
        folder,
        *place,
        *["--engine", "vllm"] * is_steered,
    ]
    serve += ["--load-format", "dummy", "--max-model-len", "2048", "--max-num-seqs", str(REQUESTS)]
    serve += ["--kv-cache-dtype", cache, "--no-enable-prefix-caching"]  # the chats are equal
    if device == "cpu":
        serve += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", "64M"]
    (requests, prompt, reply), result = sizes, Path(folder, "result.json")
    bench = [*VLLM, "bench", "serve", "--model", folder, *place, "--dataset-name", "random"]
    bench += ["--num-prompts", str(requests), "--random-input-len", str(prompt), "--ignore-eos"]
    bench += ["--random-output-len", str(reply), "--num-warmups", str(requests // 16)]
    bench += ["--save-result", "--result-filename", str(result)]
    roles = ("system", "user", "assistant", "user")
    chat = [{"role": x, "content": "a" * (prompt // len(roles))} for x in roles]
    body = {"messages": chat} | ({"lapa2": {}} if is_steered else {})
    bench += ["--backend", "openai-chat", "--endpoint", "/v1/chat/completions"]
    bench += ["--extra-body", json.dumps(body)]
    with subprocess.Popen(serve, stdout=sys.stderr) as server:
        try:
            wait_for(server, int(place[-1]))
            subprocess.run(bench, stdout=sys.stderr, check=True)
        finally:
            server.terminate()
    found = json.loads(result.read_text())
    if found["completed"] != requests:
        raise SystemExit(f"only {found['completed']} of {requests} requests were answered")
    return float(found["output_throughput"])


def main() -> None:
    options, table = harness.arguments(__doc__, cache=["auto", "fp8"]), harness.Table()
    for prefills in (0, 4):
        table.add(
            {"requests": REQUESTS, "prefills": prefills} | host_time(options.device, prefills)
        )
    if not util.find_spec("vllm") or (options.device == "cpu" and not options.quick):
        harness.remark("throughput was not measured: it needs vLLM and a GPU")
        return
    shape, *sizes = QUICK if options.quick else SETTINGS
    with tempfile.TemporaryDirectory() as folder:
        save_model(shape, folder)
        stock, ours = (
            throughput(folder, x, options.cache, options.device, sizes) for x in (False, True)
        )
    figures = {"stock": stock, "steered": ours, "of stock": ours / stock}
    table.add({"model": shape, "cache": options.cache} | figures)


if __name__ == "__main__":
    main()
