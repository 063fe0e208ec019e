import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.models import Recorder, number_tokenizer, oracle_logits, tiny

from lapa2_ext import PrefixTuning, generate, load_prefixes
from lapa2_ext.control.soft import SoftPrefix
from lapa2_ext.hf import origins, soft
from lapa2_ext.hf.prefix_files import save_prefixes

TOKENIZER = number_tokenizer()


def run(model, prefix, **options):
    method = PrefixTuning(prefix)
    return generate(
        model, TOKENIZER, ["20", "30 31 32"], method=method, max_new_tokens=6, **options
    )


@pytest.fixture
def saved(tmp_path):
    model, path = tiny("llama"), tmp_path / "prefixes.safetensors"
    model.name_or_path = "maker/tiny"
    prefixes = [
        SoftPrefix(label, origins.origin_of(model), False, *soft.keys_and_values(model, ids))
        for label, ids in {"süß": [5, 6], "007": [7, 8]}.items()
    ]
    save_prefixes(path, prefixes)
    return path, prefixes


def test_a_file_gives_back_what_was_saved(saved):
    path, prefixes = saved
    loaded = load_prefixes(str(path))
    assert list(loaded) == ["süß", "007"]
    for old, new in zip(prefixes, loaded.values(), strict=True):
        torch.testing.assert_close((new.keys, new.values), (old.keys, old.values), atol=0, rtol=0)
        assert new.origin == old.origin


def test_a_file_of_format_version_1_opens():
    prefixes = load_prefixes(Path(__file__).parents[1] / "data" / "prefixes_v1.safetensors")
    assert [(p.label, p.origin.name, p.contrastive, p.slots) for p in prefixes.values()] == [
        ("bad", "maker/tiny", True, 3),
        ("good", "maker/tiny", True, 3),
    ]
    assert prefixes["good"].keys[1].flatten().tolist() == list(range(124, 148))
    assert prefixes["bad"].values[0].flatten().tolist() == list(range(0, -24, -1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_same_model_may_have_another_name_and_dtype(saved, dtype):
    assert len(run(tiny("llama").to(dtype), load_prefixes(saved[0])["007"])) == 2


def fine_tuned():
    model = tiny("llama")
    for weight in model.model.layers.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: tiny("llama", num_hidden_layers=3), "layers or heads"),
        (lambda: tiny("gpt2"), "layers or heads"),
        (lambda: tiny("llama", seed=1), "weights"),
        (fine_tuned, "weights"),
    ],
)
def test_another_model_is_refused(saved, other, cause):
    with pytest.raises(ValueError, match=f"trained on maker/tiny, not on .*: their {cause} differ"):
        run(other(), load_prefixes(saved[0])["007"])


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved[0].write_bytes(saved[0].read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"prefixes\.safetensors is truncated"):
        load_prefixes(saved[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": "2"}, "format version 2"),
        ({"kind": "weights"}, "not a file of lapa2 soft prefixes"),
        ({"labels": '["a", "b", "c"]'}, "damaged"),
        ({"labels": "["}, "damaged"),
    ],
)
def test_a_foreign_file_is_refused(saved, changes, message):
    path = saved[0].with_name("other")
    with safe_open(saved[0], "pt") as file:
        save_file(load_file(saved[0]), path, file.metadata() | changes)
    with pytest.raises(ValueError, match=message):
        load_prefixes(path)


def adapter(family, folder, **options):
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, **options)
    model = get_peft_model(tiny(family), config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("projected", [False, True])
def test_a_peft_adapter_equals_peft(tmp_path, family, projected):
    model, seen = adapter(family, tmp_path / "mine", prefix_projection=projected), Recorder()
    prefix = load_prefixes(tmp_path / "mine")["mine"]
    results = run(tiny(family), prefix, alpha=1.5, logits_processor=[seen])
    for result, scores in zip(results, seen.scores, strict=True):
        ids = [1, *map(int, result.prompt.split())]
        expected = oracle_logits(model, ids, result.token_ids, [(0, 4, 1.5)], virtual=4)
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)


def test_an_adapter_for_a_model_of_another_name_warns(tmp_path):
    adapter("gpt2", tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "x"}))
    with pytest.warns(UserWarning, match="trained on x"):
        run(tiny("gpt2"), *load_prefixes(tmp_path / "adapter_model.safetensors").values())


def test_pickles_and_other_adapters_are_refused(tmp_path):
    adapter("gpt2", tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    torch.save({}, tmp_path / "adapter_model.bin")
    with pytest.raises(ValueError, match="is never loaded"):
        load_prefixes(tmp_path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        load_prefixes(tmp_path / "adapter_model.bin")
    get_peft_model(tiny("llama"), LoraConfig()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="a LORA adapter"):
        load_prefixes(tmp_path)
