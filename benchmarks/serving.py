"""The cost of steering in vLLM: our time on the host for each step and, wherever vLLM is installed,
the throughput of `vllm bench serve` with every request steered, beside stock vLLM's."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import timeit
import urllib.request
from importlib import util
from pathlib import Path

import harness
import numpy as np
import torch
from models import SHAPES
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import AutoConfig, PreTrainedTokenizerFast

from lapa2_ext.control.heads import Role
from lapa2_ext.control.rule_gain import Part
from lapa2_ext.control.schedules import HeadFloor, RuleGain
from lapa2_ext.control.spans import TokenSpan
from lapa2_ext.serving import biases
from lapa2_ext.serving.steps import Planner

REQUESTS = 256
# The model's shape, the requests, and the tokens of a prompt and of a reply.
SETTINGS, QUICK = ("Llama-3-8B", 512, 512, 256), ("tiny", 4, 32, 4)
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]


def host_time(device: str, prefills: int) -> float:
    """In milliseconds, with all the spans that a request can have. No layer adds to it."""
    spans = [
        TokenSpan(range(i, i + 9), RuleGain(), part=Part(Role.RULE, 9, 3, 50)) for i in range(7)
    ]
    one = biases.rows_of([*spans, TokenSpan(range(20, 30), HeadFloor())], 100)
    slots, rows = np.arange(REQUESTS), np.repeat(one[None], REQUESTS, axis=0)
    counts = [1] * (REQUESTS - prefills) + [512] * prefills
    starts, planner = np.cumsum([0, *counts]), Planner(REQUESTS, False, True, torch.device(device))
    tensors = (
        torch.full((starts[-1],), 600, device=device),
        torch.tensor(starts, dtype=torch.int32, device=device),
        torch.full((REQUESTS,), 601, dtype=torch.int32, device=device),
        torch.zeros(REQUESTS, 64, dtype=torch.int32, device=device),
    )
    times = timeit.repeat(
        lambda: planner.plan(rows[slots], starts, max(counts), *tensors), number=1, repeat=200
    )
    return float(np.median(times)) * 1e3


def save_model(shape: str, folder: str) -> None:
    """With no weights: vLLM makes random ones."""
    config = AutoConfig.for_model(**SHAPES[shape], architectures=["LlamaForCausalLM"])
    words = Tokenizer(WordLevel({str(token): token for token in range(config.vocab_size)}, "0"))
    words.pre_tokenizer = WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config.save_pretrained(folder)


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
            return
        time.sleep(1)
    raise SystemExit("the server did not start")


def throughput(folder: str, is_steered: bool, device: str, sizes: list[int]) -> float:
    """Output tokens a second."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--host", "127.0.0.1", "--port", str(free.getsockname()[1])]
    serve = [
        *([sys.executable, "-m", "lapa2_ext"] if is_steered else VLLM),
        "serve",
        folder,
        *place,
    ]
    serve += ["--load-format", "dummy", "--max-model-len", "2048", "--max-num-seqs", str(REQUESTS)]
    if device == "cpu":
        serve += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", "64M"]
    (requests, prompt, reply), result = sizes, Path(folder, "result.json")
    bench = [*VLLM, "bench", "serve", "--model", folder, *place, "--dataset-name", "random"]
    bench += ["--num-prompts", str(requests), "--random-input-len", str(prompt), "--ignore-eos"]
    bench += ["--random-output-len", str(reply)]
    bench += ["--save-result", "--result-filename", str(result)]
    settings = {"lapa2": {"spans": [{"positions": [0, prompt // 4]}]}}
    bench += ["--extra-body", json.dumps(settings)] * is_steered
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
    options, table = harness.arguments(__doc__), harness.Table()
    for prefills in (0, 4):
        case = {"requests": REQUESTS, "prefills of 512": prefills}
        table.add(case | {"ms on the host": host_time(options.device, prefills)})
    if not util.find_spec("vllm") or (options.device == "cpu" and not options.quick):
        harness.remark("throughput was not measured: it needs vLLM and a GPU")
        return
    shape, *sizes = QUICK if options.quick else SETTINGS
    with tempfile.TemporaryDirectory() as folder:
        save_model(shape, folder)
        stock, steered = (throughput(folder, x, options.device, sizes) for x in (False, True))
    table.add({"model": shape, "stock": stock, "steered": steered, "of stock": steered / stock})


if __name__ == "__main__":
    main()
