import math
from pathlib import Path

import pytest
import torch
from support.models import Recorder, number_tokenizer, tiny

from lapa2_ext import HeadFloor, LengthAware, ShareFloor
from lapa2_ext.hf.origins import origin_of
from lapa2_ext.related.cocon.block import Block, fewest_heads
from lapa2_ext.related.cocon.engine import ContentEngine, ContentSteering
from lapa2_ext.related.cocon.host import Host
from lapa2_ext.related.cocon.learner import ContentLearner, samples_of

START, LAYER = 1, 1


@pytest.fixture(params=["gpt2", "llama"])
def model(request):
    return tiny(request.param, num_hidden_layers=3)


@pytest.fixture
def block(model):
    block = Block(32, 4, LAYER, origin_of(model))
    block.calibrate(torch.randn(100, 32) + 1)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.15)
    return block


def numbers(text):
    return [*map(int, text.split())]


@torch.no_grad()
def uncached(model, block, tokens, first, contents, bias):
    """One row's logits in one pass. The block acts from position `first` on, and
    bias(position, content key, the contents' share so far) is added to its logits."""
    lower = [
        model(torch.tensor([[START, *x]]), output_hidden_states=True).hidden_states[LAYER][:, 1:]
        for x in contents
    ]
    keys, values = block.content_keys_and_values(torch.cat([torch.zeros(1, 0, 32), *lower], dim=1))
    size = keys.shape[2]

    def attend(q, k, v):
        k, v, rows = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2), []
        for i in range(len(tokens)):
            logits = q[:, :, i : i + 1] @ k[:, :, : size + i + 1].mT / math.sqrt(q.shape[3])
            share = float(logits.softmax(dim=3)[..., :size].sum(dim=3).mean())
            logits[..., :size] += torch.tensor([bias(i, j, share) for j in range(size)])
            rows.append(logits.softmax(dim=3) @ v[:, :, : size + i + 1])
        return torch.cat(rows, dim=2)

    def edit(_, inputs, states):
        return torch.cat([states[:, :first], block(states, attend)[:, first:]], dim=1)

    layers = model.transformer.h if model.config.model_type == "gpt2" else model.model.layers
    with layers[LAYER - 1].register_forward_hook(edit):
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def decode(model, block, rows, schedule=None, samples=1):
    """Each row is a prompt, contents, taus and alpha. Returns each sample's tokens and logits."""
    seen = Recorder()
    options = {"max_new_tokens": 7, "logits_processor": [seen], "num_return_sequences": samples}
    engine, groups = ContentEngine(model, number_tokenizer(), block, **options), []
    for prompt, contents, taus, alpha in rows:
        own = schedule or HeadFloor() if alpha is None else LengthAware(alpha)
        steering = ContentSteering(contents=contents, taus=taus, content_schedule=own)
        groups.append(engine.prepare(prompt, steering))
    return [*zip([x.token_ids for x in engine.run(groups, 0, seed=0)], seen.scores, strict=True)]


def test_cached_decoding_is_the_uncached_pass(model, block):
    rows = [
        ("5 6 7 8", ("20 21 22",), (0.0,), 0.0),
        ("9", ("30", "31 32 33 34"), (1.5, -1.0), 0.0),
        ("10 11", ("40 41", "42"), (0.5, 0.5), 0.8),
    ]
    for number, (new, logits) in enumerate(decode(model, block, rows, samples=2)):
        prompt, texts, taus, alpha = rows[number // 2]
        prompt, contents = [START, *numbers(prompt)], [*map(numbers, texts)]
        by_key = [tau for tau, content in zip(taus, contents, strict=True) for _ in content]

        def bias(i, j, _, by_key=by_key, alpha=alpha, prompt=prompt):
            grown = (len(by_key) + i + 1) / len(by_key) if i >= len(prompt) else 1
            return by_key[j] + alpha * math.log(grown)

        expected = uncached(model, block, prompt + new[:-1], len(prompt) - 1, contents, bias)
        torch.testing.assert_close(logits, expected[-7:], atol=1e-4, rtol=0)


def test_a_closed_loop_holds_the_contents(model, block):
    [(new, logits)] = decode(model, block, [("5 6", ("20 21",), (0.0,), None)], ShareFloor(0.7))

    def bias(i, _, share):
        return max(math.log(0.7 / share), 0) if i >= 3 else 0

    expected = uncached(model, block, [START, 5, 6, *new[:-1]], 2, [[20, 21]], bias)
    torch.testing.assert_close(logits, expected[-7:], atol=1e-4, rtol=0)


def test_the_model_is_left_as_it_was(model, block):
    before = model(ids := torch.tensor([[5, 6]])).logits
    decode(model, block, [("5 6", ("20 21",), (0.0,), 0.0)])
    assert model(ids).logits.equal(before)


@pytest.fixture
def samples(model):
    ids = torch.randint(2, 97, [90], generator=torch.Generator().manual_seed(0)).tolist()
    found = samples_of(ids, Host(model, number_tokenizer(), LAYER), seed=0)
    assert len({sample.split for sample in found}) > 1
    return [sample._replace(offset=0) for sample in found]


def learner_of(model, block, plain_steps):
    return ContentLearner(Host(model, number_tokenizer(), LAYER), block, plain_steps)


def test_the_self_and_null_losses(model, block, samples):
    for x, ours in zip(samples, learner_of(model, block, 1)(samples), strict=True):
        rest, expected = x.ids[x.split :], 0

        def hiding(i, j, _, x=x):
            return -math.inf if x.masked[i] and j == i - x.split else 0.0

        for contents in ([rest], []):
            logits = uncached(model, block, [START, *x.ids[:-1]], x.split, contents, hiding)
            expected += torch.nn.functional.cross_entropy(logits[x.split :], torch.tensor(rest))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.fixture
def copier():
    """Maps a text to how much it raises each token, under the content 10 to 19.

    Its states hold their token and the one before, mixed by a fixed matrix.
    """
    torch.manual_seed(0)
    head, mixing = torch.randn(200, 128), torch.randn(128, 128) / 11
    head[:, 64:] = 0

    def states(ids):
        return (head[ids] + head[ids.roll(1, dims=1)].roll(64, dims=2)) @ mixing

    ids, block = torch.randint(200, [128, 30]), Block(128, 2, LAYER, None)
    block.calibrate(states(ids).flatten(0, 1))
    block.start_as_copier(states(ids), head[ids])
    keys, values = block.content_keys_and_values(states(torch.arange(10, 20)[None]))

    def attend(q, k, v):
        k, v = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
        return (q @ k.mT / 8).softmax(dim=3) @ v

    def raised(text):
        text = states(torch.tensor([[0, *text, 0]]))[:, 1:-1]
        return (block(text, attend) - text)[0, -1] @ head.T

    return raised


def test_the_copier_raises_the_token_that_follows_in_the_content(copier):
    assert [int(copier([40, last]).argmax()) for last in (14, 11, 17)] == [15, 12, 18]


def test_the_copier_leaves_a_pair_that_is_written(copier):
    assert copier([14, 15, 40, 14])[15] < copier([30, 31, 40, 14])[15] / 3


def test_heads_are_as_wide_as_the_kernels_take():
    assert [fewest_heads(width) for width in (32, 256, 576, 768, 1600)] == [1, 1, 3, 3, 8]


def test_the_critic_and_the_block_pull_against_each_other(model, block, samples):
    learner = learner_of(model, block, plain_steps=0)
    plain = learner.eval()(samples)
    content, real = learner.content([x.ids[x.split :] for x in samples])
    y = learner._host.lower(learner._write(samples, content, real))
    cycle = learner.loss(samples, y, torch.ones(y.shape[:2], dtype=torch.bool))
    believed, fooled = (learner.critic(x).sigmoid() for x in (content[:, : y.shape[1]], y))
    adversarial = -believed.log() - (1 - fooled).log()
    learner.train()(samples).sum().backward()
    for part, sign in ((learner.critic, 1), (block, -1)):
        weights, loss = [*part.parameters()], (plain + cycle + sign * adversarial).sum()
        expected = torch.autograd.grad(loss, weights, retain_graph=True)
        torch.testing.assert_close([x.grad for x in weights], [*expected], atol=1e-3, rtol=1e-3)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_file_of_format_version_1_opens():
    block = Block.load(Path(__file__).parents[2] / "data" / "cocon_v1.safetensors")
    assert (block.width, block.heads, block.layer, block.origin.name) == (4, 2, 3, "maker/tiny")
    assert block.mix.weight.flatten().tolist() == list(range(16))
