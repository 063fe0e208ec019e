"""Models that pass their attention something of their own, share layers, or read their padding."""

import contextlib
import re
import subprocess
import sys

import peft
import pytest
import torch
from support.chats import chat, chat_model, letter_tokenizer
from support.docs import ROOT
from support.models import Recorder, left_padded, number_tokenizer, oracle_logits, run, tiny
from support.rules import random_heads
from support.spans import at

from lapa2_ext import HeadFloor, PreAdd, PrefixTuning, generate, load_prefixes, score, steer

PROMPT, BOOSTS = [1, 11, 12, 13, 14, 15, 16], [(1, 4, 1.5)]
SMALL = {"intermediate_size": 32, "num_key_value_heads": 2, "num_hidden_layers": 4}
GEMMA_4 = SMALL | {"num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 16}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 |= {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}


def steered_logits(model, prompts=(PROMPT,), **settings):
    settings = settings if "alpha" in settings else {"schedule": HeadFloor()} | settings
    with steer(model, spans=at((1, 4)), **settings):
        return torch.stack(run(model, left_padded(prompts), steps=4).logits, dim=1)


def generated_scores(model, prompts, **settings):
    settings |= {"logits_processor": [seen := Recorder()], "max_new_tokens": 4, "do_sample": False}
    generate(model, number_tokenizer(), prompts, **settings)
    return seen.scores.log_softmax(dim=2)


def test_no_family_is_wrong_or_crashes(tmp_path):
    (page := tmp_path / "models.md").write_text("## Every family\n")
    command = [sys.executable, ROOT / "benchmarks/families.py", "--page", page]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, re.findall(r".*\t(?:wrong|crashes)\t.*", done.stdout) or done.stderr
    assert int(re.search(r"Works \| (\d+)", page.read_text())[1]) >= 140


@pytest.mark.parametrize("alpha", [0, 1])
def test_an_unknown_argument_is_refused_by_name(alpha):
    def passing(value):
        def hook(_, args, named):
            return args, named | {"gain": value}

        return model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)

    model = tiny("llama")
    with passing(None):
        steered_logits(model, alpha=alpha)
    with passing(2.0):
        with pytest.raises(ValueError, match="the argument `gain`"):
            steered_logits(model, alpha=alpha)
        with pytest.raises(ValueError, match="the argument `gain`"):
            generated_scores(model, "14", prefix="11", alpha=alpha)


def test_a_layer_that_drops_the_keywords_is_biased_too():
    def drop(_, args, named):
        return args, {name: x for name, x in named.items() if name != "lapa2_context"}

    model = tiny("llama")
    expected = oracle_logits(model, PROMPT, [21, 22], BOOSTS).log_softmax(dim=1)
    logits = steered_logits(model, alpha=1.5)
    model.model.layers[0].self_attn.register_forward_pre_hook(drop, with_kwargs=True)
    assert torch.equal(steered_logits(model, alpha=1.5), logits)
    (found,) = score(model, number_tokenizer(), "14 15 16", "21 22", prefix="11 12 13", alpha=1.5)
    assert found.token_logprobs == pytest.approx(expected[[0, 1], [21, 22]].tolist(), abs=1e-4)


@pytest.mark.parametrize(("attending", "biased"), [((0,), 0), ((0, 1), 1), ((1, 3), 3)])
def test_the_default_finds_an_attention_layer_in_a_hybrid(attending, biased):
    kinds = ["full_attention" if layer in attending else "conv" for layer in range(4)]
    model = tiny("lfm2", **SMALL, layer_types=kinds)
    logits = steered_logits(model)
    torch.testing.assert_close(logits, steered_logits(model, layers=[biased]))
    assert not torch.allclose(logits, steered_logits(model, alpha=0), atol=1e-3)


def test_a_module_that_serves_several_layers_counts_as_each():
    kinds = ["hybrid", "linear_attention", "hybrid", "linear_attention"]
    mamba = {"mamba_d_state": 4, "n_mamba_heads": 2, "chunk_size": 8, "num_key_value_heads": 4}
    model = tiny("zamba2", **SMALL | mamba, layers_block_type=kinds)
    torch.testing.assert_close(steered_logits(model), steered_logits(model, layers=[2]))
    assert not torch.allclose(steered_logits(model), steered_logits(model, layers=[0]), atol=1e-3)


def test_a_call_that_biases_no_layer_is_an_error():
    model = tiny("llama", num_hidden_layers=4)
    del model.model.layers[2:]  # pruned, with the config left as it was
    with pytest.raises(RuntimeError, match="HeadFloor would bias no layer"):
        steered_logits(model, schedule=HeadFloor())


def test_shared_layers_run_several_branches():
    model = tiny("gemma4_text", **GEMMA_4)
    found = generated_scores(model, "14 15 16", method=PreAdd("11 12 13", strength=1), alpha=1.5)
    torch.testing.assert_close(found, steered_logits(model, alpha=1.5).log_softmax(dim=2))


@pytest.mark.filterwarnings("ignore:Prefix tuning injected")
def test_an_adapter_for_shared_layers_of_two_widths(tmp_path):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted = peft.get_peft_model(tiny("gemma4_text", **GEMMA_4), config).eval()
    adapted.save_pretrained(tmp_path)
    expected = torch.stack(run(adapted, left_padded([[1, 14]]), steps=4).logits, dim=1)
    method = PrefixTuning(*load_prefixes(tmp_path).values())
    found = generated_scores(tiny("gemma4_text", **GEMMA_4), "14", method=method, alpha=0)
    torch.testing.assert_close(found, expected.log_softmax(dim=2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapter", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
@pytest.mark.parametrize("inside", [True, False])
def test_a_disabled_adapter_leaves_the_base_model(adapter, inside):
    config, plain = adapter(task_type="CAUSAL_LM", num_virtual_tokens=3), tiny("llama")
    model = peft.get_peft_model(tiny("llama"), config).eval()
    blocks = [model.disable_adapter(), steer(model, spans=at((1, 4)), alpha=1.5)]
    with contextlib.ExitStack() as stack:
        for block in reversed(blocks) if inside else blocks:
            stack.enter_context(block)
        logits = torch.stack(run(model, left_padded([PROMPT]), steps=4).logits, dim=1)
    torch.testing.assert_close(logits, steered_logits(plain, alpha=1.5))
    with model.disable_adapter():
        found = generated_scores(model, "14 15 16", prefix="11 12 13", alpha=1.5)
    torch.testing.assert_close(found, logits.log_softmax(dim=2))


def test_padding_is_masked_in_recurrent_gemma():
    model = tiny("recurrent_gemma", **SMALL, lru_width=32, w_init_variance_scale=1.0)
    torch.nn.init.normal_(model.get_input_embeddings().weight)  # the padding's row starts at 0
    short = PROMPT[:5]
    beside = steered_logits(model, [PROMPT, short], alpha=1.5)[1:]
    torch.testing.assert_close(beside, steered_logits(model, [short], alpha=1.5), atol=1e-4, rtol=0)


def test_a_model_that_counts_its_own_positions_is_not_padded():
    model = tiny("pegasus", decoder_layers=2, decoder_attention_heads=4, init_std=0.3)
    options = {"prefix": "11", "alpha": 1.5, "max_new_tokens": 8, "do_sample": False}
    prompts, tokenizer = ["14 15 16 17", "14", "15"], number_tokenizer()
    alone = [generate(model, tokenizer, prompt, **options)[0] for prompt in prompts]
    assert generate(model, tokenizer, prompts, **options) == alone
    with pytest.warns(match="padding changes the logits of PegasusForCausalLM"):
        steered_logits(model, [PROMPT, PROMPT[:5]])


class Packed(torch.Tensor):
    """As a quantised weight: a class of its own with a float dtype, which cannot be indexed."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func is not torch.Tensor.__getitem__
        if func is torch.Tensor.detach:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def test_quantised_weights_are_not_sampled_to_tell_the_model(tmp_path):
    model, options = chat_model(), {"heads": tmp_path / "heads", "do_sample": False}
    random_heads(model, options["heads"])
    plain = generate(model, letter_tokenizer(), chat("A", "B"), max_new_tokens=4, **options)
    for layer in (x for x in model.model.modules() if isinstance(x, torch.nn.Linear)):
        layer.weight = torch.nn.Parameter(layer.weight.detach().as_subclass(Packed), False)
    assert generate(model, letter_tokenizer(), chat("A", "B"), max_new_tokens=4, **options) == plain
