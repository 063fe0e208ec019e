import itertools
import math
from pathlib import Path

import pytest
import torch

from lapa2_ext.related.transformer_xl.model import START, Shape, TransformerXL
from lapa2_ext.related.transformer_xl.scoring import bits_per_byte, losses
from lapa2_ext.related.transformer_xl.writing import Reader, write

TEXT = b"the quick brown fox jumps"


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = TransformerXL(Shape(layers=2, width=8, heads=2, segment=4, clamp=9)).double()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.6)
    return model.requires_grad_(False)


def naive(model, text, keys_of=lambda i: range(i + 1), bias=lambda i, j: 0):
    """The logits, pair by pair. Byte i sees `keys_of(i)`, as if they stood side by side."""
    width, size = model.shape.width, model.shape.width // model.shape.heads

    def sinusoid(distance):
        angles = [min(distance, model.shape.clamp) / 1e4 ** (i / width) for i in range(0, width, 2)]
        return torch.tensor([*map(math.sin, angles), *map(math.cos, angles)], dtype=torch.float64)

    x = model.embedding.weight[[*text]]
    for layer in model.layers:
        own, out = layer.attention, torch.zeros_like(x)
        q, (k, v) = own.query(layer.norm(x)), own.key_and_value(layer.norm(x)).chunk(2, dim=1)
        for i, head in itertools.product(range(len(text)), range(model.shape.heads)):
            part, keys, logits = slice(head * size, (head + 1) * size), [*keys_of(i)], []
            for distance, j in zip(reversed(range(len(keys))), keys, strict=True):
                content = (q[i, part] + own.u[head, 0]) @ k[j, part]
                position = (q[i, part] + own.v[head, 0]) @ own.distance(sinusoid(distance))[part]
                logits.append((content + position) / math.sqrt(size) + bias(i, j))
            out[i, part] = torch.stack(logits).softmax(dim=0) @ v[keys, part]
        x = x + own.mix(out)
        x = x + layer.feed_forward(x)
    return model.head(x)


def close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def nats(logits, text):
    return torch.nn.functional.cross_entropy(
        logits[:-1], torch.tensor([*text[1:]]), reduction="none"
    )


def test_the_relative_term_is_the_double_loop(model):
    close(model(torch.tensor([[*TEXT]]), None)[0][0], naive(model, TEXT))


def test_segments_equal_one_pass_where_the_memory_covers_the_text(model):
    whole = nats(model(torch.tensor([[*TEXT]]), None)[0][0], TEXT)
    close(torch.cat([*losses(model, [TEXT], len(TEXT))], dim=1)[0], whole)
    short = torch.cat([*losses(model, [TEXT], 8)], dim=1)[0]
    close(short[:12], whole[:12])
    assert not short[12:].allclose(whole[12:], atol=1e-3)


@pytest.mark.parametrize("mem_len", [0, 3, 6])
def test_the_score_counts_every_byte_under_a_short_memory(model, mem_len):
    logits = naive(model, START + TEXT, lambda i: range(max(i // 4 * 4 - mem_len, 0), i + 1))
    expected = float(nats(logits, START + TEXT).mean()) / math.log(2)
    assert bits_per_byte(model, TEXT, mem_len) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("prefix", "alpha"), [(b"pin", 0.7), (b"pin", 0), (b"", 0.7)])
def test_a_prefix_stays_in_view_under_the_bias(model, prefix, alpha):
    given, pinned, mem_len = len(prefix) + 3, len(START + prefix) if prefix else 0, 5

    def keys_of(i):
        return sorted({*range(min(pinned, i)), *range(max(i - mem_len, 0), i + 1)})

    def bias(i, j):
        return alpha * math.log(len(keys_of(i)) / pinned) if i >= given and j < pinned else 0

    expected = naive(model, START + prefix + b"ab" + TEXT, keys_of, bias)
    reader = Reader(model, prefix, b"ab", mem_len, alpha)
    for place, byte in enumerate(TEXT, given - 1):
        close(reader.logits[0], expected[place])
        reader.feed(byte)


def test_the_memory_does_not_grow(model):
    sizes = []
    model.register_forward_hook(lambda _, inputs, out: sizes.append(out[1][0].shape[1]))
    assert len([*itertools.islice(write(Reader(model, b"pin", b"", 5, 1), 1.0, seed=0), 50)]) == 50
    assert max(sizes) == len(START + b"pin") + 5 + 1


def test_a_folder_of_format_version_1_opens():
    model = TransformerXL.load(Path(__file__).parents[2] / "data" / "xl_v1")
    assert model.shape == Shape(layers=1, width=2, heads=1, segment=4, clamp=8)
    assert model.embedding.weight.flatten().tolist() == list(range(512))
