"""The decode step as a CUDA graph, or without a GPU as a tape."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.chats import NAMES, chat, letter_tokenizer
from support.models import Recorder, tiny
from support.rules import random_heads
from support.tape import Tape
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lapa2_ext import HeadFloor, ShareFloor, generate
from lapa2_ext.engine import replay, runner

pytestmark = pytest.mark.filterwarnings("ignore:from token", "error:the model's step runs without")

TOKENIZER = letter_tokenizer()
CHATS = [chat("ABCD" * 17, "a", "cd", "EF"), chat("ABCD" * 17, "ab", "c", "GHHG")]
SETTINGS = {
    "the default for rules": {},
    "calibrated heads": {"heads": True},
    "guidance": {"guidance": 1},
    "a floor in the kernel": {"schedule": HeadFloor(0.95), "num_return_sequences": 2},
    "a floor in Python": {"schedule": ShareFloor(0.95)},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(runner, "can_capture", lambda _: True)
        monkeypatch.setattr(replay, "capture", Tape().capture)
    return request.param


def scores(model, **options):
    seen = Recorder()
    options |= {"max_new_tokens": 24, "eos_token_id": [], "seed": 0, "logits_processor": [seen]}
    generate(model, TOKENIZER, CHATS, **options)
    return seen.scores


def letters_model(family, device, **changes):
    return tiny(family, vocab_size=len(NAMES), max_position_embeddings=256, **changes).to(device)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_replay_equals_the_step(family, setting, device, steps, tmp_path):
    model, options = letters_model(family, device), SETTINGS[setting]
    if "heads" in options:
        random_heads(model, tmp_path / "heads")
        options = options | {"heads": tmp_path / "heads"}
    replayed = scores(model, **options)
    assert len(steps) == 3  # to warm up, to be watched and to be captured
    expected = scores(model.cpu(), **options, disable_compile=True)
    torch.testing.assert_close(replayed.cpu(), expected, atol=2e-4, rtol=0)


def test_sequences_that_join_take_over_the_graph_of_their_batch_size(device, steps):
    model = letters_model("llama", device)
    chats = [chat("AB" * (1 + i % 3), "EF" * (1 + i % 2), "GH", "EF") for i in range(14)]
    options = {"max_new_tokens": 20, "eos_token_id": [*range(20, 30)], "seed": 0, "batch_size": 4}
    expected = generate(model, TOKENIZER, chats, **options, disable_compile=True)
    assert len({len(result.token_ids) for result in expected}) > 4 and len(steps) > 30
    steps.clear()
    assert generate(model, TOKENIZER, chats, **options) == expected
    assert len(steps) <= 15


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_tape_freezes_what_python_counts(device):
    model, count = letters_model("llama", device), iter([0] * 99)
    model.lm_head.register_forward_hook(lambda module, x, logits: logits + next(count))
    plain, count = scores(model), iter(range(99))
    assert (scores(model) - plain)[0, :, 0].diff().round().tolist()[1:] == [1] * 2 + [0] * 20


def test_a_step_that_waits_is_not_captured(device, steps):
    model = letters_model("llama", device)
    expected = scores(model, disable_compile=True)
    model.lm_head.register_forward_hook(lambda module, x, logits: logits + 0 * logits.sum().item())
    with pytest.warns(RuntimeWarning, match="waits for the device"):
        torch.testing.assert_close(scores(model), expected)
    assert len(steps) == 2 * 23


def test_the_watch_leaves_other_threads_alone():
    with ThreadPoolExecutor(1) as pool, replay.HostSyncs() as syncs:
        pool.submit(lambda: torch.ones(1).item()).result()
        assert not pool.submit(is_in_torch_dispatch_mode).result()
    assert not syncs.found


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_device_usable():
    model, stream = letters_model("llama", "cuda"), torch.cuda.current_stream()
    expected = scores(model)
    hook = model.lm_head.register_forward_hook(  # a wait that no ATen call shows
        lambda *_: torch.cuda.current_stream().synchronize()
    )
    with pytest.warns(RuntimeWarning, match="runs without a CUDA graph"):
        torch.testing.assert_close(scores(model), expected)
    hook.remove()
    assert torch.cuda.current_stream() == stream
    assert torch.rand(4, device="cuda").isfinite().all()
    torch.testing.assert_close(scores(model), expected)


@pytest.mark.gpu
def test_graphs_reuse_their_memory():
    model, reserved = letters_model("llama", "cuda"), []
    for _ in range(12):
        scores(model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]


@pytest.mark.gpu
def test_threads_generate_at_once():
    model = letters_model("llama", "cuda")
    boosts = [0.5, 1, 1.5, 2] * 3
    expected = [scores(model, boost=boost) for boost in boosts]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(lambda x: scores(model, boost=x), boosts)], expected)


@pytest.mark.gpu
def test_a_mixture_of_experts_is_captured(steps):
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 4}
    model = letters_model("mixtral", "cuda", **sizes)
    replayed = scores(model)
    assert len(steps) == 3
    torch.testing.assert_close(replayed.cpu(), scores(model.cpu()), atol=2e-4, rtol=0)
