"""llama.cpp as a peer. It needs its programs on PATH (conda-forge has them), and gguf."""

import json
import shutil
import subprocess
from importlib import util
from pathlib import Path
from typing import Any

import torch

PRECISIONS = ("F32", "Q8_0")  # the names of the files that `save` writes
_BENCH, _QUANTIZE = "llama-batched-bench", "llama-quantize"


def is_installed() -> bool:
    return bool(shutil.which(_BENCH) and shutil.which(_QUANTIZE) and util.find_spec("gguf"))


def save(model: Any, folder: Path) -> None:
    """A Llama's weights, at each precision. Their order within a head is wrong for llama.cpp's
    rotary encoding, which changes no time."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(folder / PRECISIONS[0], "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    files = (folder / precision for precision in PRECISIONS)
    subprocess.run([_QUANTIZE, *files, PRECISIONS[1]], check=True, capture_output=True)


def seconds(file: Path, rows: int, prompt: int, new: int) -> tuple[float, float]:
    """To the first token, and from there to the last. Its own clock leaves out sampling."""
    sizes = {"-npl": rows, "-npp": prompt, "-ntg": new - 1, "-c": rows * (prompt + new + 256)}
    options = sizes | {"-m": file, "-t": torch.get_num_threads(), "--output-format": "jsonl"}
    command = [_BENCH, *(str(word) for pair in options.items() for word in pair)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = json.loads(next(x for x in output.splitlines() if x.startswith("{")))
    return found["t_pp"], found["t_tg"]
