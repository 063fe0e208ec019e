"""8-bit weights, against a float model that is given the same rounded weights and inputs."""

import copy
import json
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.chats import NAMES, chat, letter_tokenizer
from support.models import Recorder, tiny
from support.rules import random_heads
from torch import nn
from transformers import CompileConfig

from lapa2_ext import Chat, explain, generate, quantize, score, steered
from lapa2_ext.hf import cpu_linear, loading
from lapa2_ext.ops import kernels
from lapa2_ext.ops.int8 import Int8Weight

TOKENIZER, CHAT = letter_tokenizer(), chat("ABC", "ab", "cd", "EF")
IDS = torch.arange(2, 20).view(2, 9)


def model_of(family="llama", seed=0, **changes):
    sizes = {"hidden_size": 72, "vocab_size": len(NAMES), "initializer_range": 0.1}
    sizes |= {"head_dim": 18} if family == "llama" else {}
    return tiny(family, seed, **sizes | changes)


def in_blocks(x):
    """Each 32 of a row's numbers as whole multiples of their largest over 127."""
    parts = x.split(32, dim=-1)
    steps = [part.abs().amax(dim=-1, keepdim=True) / 127 for part in parts]
    return torch.cat([(a / b).round() * b for a, b in zip(parts, steps, strict=True)], dim=-1)


@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(45, 100), (64, 96)])
def test_a_product(rows, dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, bias, x = (
        torch.randn(x).to(dtype) for x in ((outputs, inputs), (outputs,), (rows, inputs))
    )
    weight[3], x[:, 5] = 0, 300  # an outlier costs only its own block its precision
    packed = Int8Weight.of(weight)
    rounded = packed.float().dequantized()
    for own, theirs in zip(rounded.split(32, 1), weight.float().split(32, 1), strict=True):
        assert ((own - theirs).abs() <= theirs.abs().amax(1, keepdim=True) / 250).all()
    expected = in_blocks(x.double()) @ rounded.double().T + bias
    transposed = Int8Weight.of(weight.T.contiguous(), is_transposed=True)
    for out in (nn.functional.linear(x, packed, bias), torch.addmm(bias, x, transposed)):
        error = (out - expected).abs() - expected.abs() * torch.finfo(dtype).eps
        assert error.quantile(0.8) < 1e-3 and error.max() < 0.1  # a tie may round either way


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_stays_one_in_its_own_row(value):
    x = torch.ones(2, 64)
    x[0, 40] = value
    out = nn.functional.linear(x, Int8Weight.of(torch.ones(32, 64)), None)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "opt", "gpt_oss"])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_model_stays_near_its_own_logits(family, has_kernel, monkeypatch, recwarn):
    model = model_of(family, **{"word_embed_proj_dim": 72} if family == "opt" else {})
    expected = model(IDS).logits
    if not has_kernel:
        monkeypatch.setattr(kernels, "extension", lambda: "there is no extension")
    assert quantize(quantize(model)) is model
    errors = (model(IDS).logits - expected).norm(dim=2) / expected.norm(dim=2)
    assert 0 < errors.median() < 0.06
    assert any("int8 weights are slow" in str(x.message) for x in recwarn) != has_kernel


def test_tied_weights_stay_one_and_the_model_shrinks():
    model = model_of(hidden_size=256, intermediate_size=256, head_dim=64, tie_word_embeddings=True)
    before = model.get_memory_footprint()
    quantize(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    packed = sum(x.blocks.nbytes for x in model.parameters() if isinstance(x, Int8Weight))
    assert 0.25 < packed / before < 0.28 and model.get_memory_footprint() / before < 0.26


def test_every_call_gives_the_same_scores(tmp_path):
    model = model_of()
    random_heads(model, tmp_path / "heads")
    quantize(model)
    greedy, seen = {"do_sample": False, "max_new_tokens": 20, "eos_token_id": []}, Recorder()
    (result,) = generate(model, TOKENIZER, CHAT, logits_processor=[seen], **greedy)
    inputs = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    stock = steered(model, TOKENIZER).generate(**inputs, **greedy)
    assert stock[0, -20:].tolist() == result.token_ids
    compiled = {"compile_config": CompileConfig(backend="aot_eager", fullgraph=True)}
    assert generate(model, TOKENIZER, CHAT, **greedy, **compiled) == [result]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert generate(twin, TOKENIZER, CHAT, **greedy) == [result]
    assert Chat(model, TOKENIZER, system="ABC", **greedy).send("ab").token_ids
    assert score(model, TOKENIZER, CHAT, "ab") and explain(model, TOKENIZER, CHAT, reply="ab")
    assert generate(model, TOKENIZER, CHAT, heads=tmp_path / "heads", guidance=1, **greedy)
    with pytest.raises(ValueError, match="their weights differ"):
        generate(quantize(model_of(seed=1)), TOKENIZER, CHAT, heads=tmp_path / "heads")


def test_an_adapter_stays_on():
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(model_of(), config).eval()
    expected = model(IDS).logits
    assert (quantize(model)(IDS).logits - expected).norm() < 0.06 * expected.norm()
    with pytest.raises(ValueError, match="int8 weights cannot have its weights changed"):
        model.merge_adapter()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, _: model(IDS, labels=IDS).loss.backward(), "cannot be trained"),
        (lambda model, folder: model.save_pretrained(folder), "cannot be saved"),
        (lambda model, _: model.to("meta"), "cannot move to meta"),
        (lambda *_: quantize(model_of().to("meta")), "only on a CPU"),
        (lambda *_: quantize(model_of().double()), "has nothing for int8"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(action, message, tmp_path):
    model = quantize(model_of())
    with pytest.raises(ValueError, match=message):
        action(model, tmp_path)
    assert model(IDS).logits.isfinite().all()


def saved(folder, dtype, family="llama"):
    model_of(family).to(dtype).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("stored", "family", "instructions", "quickest"),
    [
        (torch.float32, "llama", "AVX-512 with bf16", torch.float32),
        (torch.bfloat16, "llama", "AVX2", torch.bfloat16),
        (torch.bfloat16, "llama", "portable", torch.float32),
        (torch.bfloat16, "gpt_oss", "AVX-512 with bf16", torch.bfloat16),
        (torch.bfloat16, "gpt_oss", "AVX2", torch.float32),  # torch multiplies its experts
    ],
    ids=str,
)
def test_the_quickest_precision(stored, family, instructions, quickest, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: "bf16" in instructions)
    monkeypatch.setattr(kernels.extension(), "cpu", instructions)
    monkeypatch.setattr(cpu_linear, "_most_rows", lambda _: 64)
    name, cpu = saved(tmp_path, stored, family), torch.device("cpu")
    dtypes = [loading.load(name, cpu, x)[0].dtype for x in ("quickest", "auto", "int8")]
    assert dtypes == [quickest, torch.float32, torch.float32]


def test_the_commands(lapa2, tmp_path):
    model = "--model", saved(tmp_path / "model", torch.bfloat16)
    job = "generate", *model, "--prompt", "ab", "--max-new-tokens", "3", "--output", "out.jsonl"
    assert lapa2(*job, "--dtype", "int8")[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["dtype"] == "int8"
    code, _, said = lapa2(*job, "--resume")
    assert code and "has the dtype 'int8'" in said
    for command in (["calibrate"], ["train", "prefix", "--data", "out.jsonl", "--output", "x"]):
        code, _, said = lapa2(*command, *model, "--dtype", "int8")
        assert code and "--dtype int8 cannot train" in said
