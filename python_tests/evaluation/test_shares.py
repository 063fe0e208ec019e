import pytest
import torch
from support.models import left_padded, run, tiny
from support.spans import at

from lapa2_ext import LengthAware, ShareFloor, steer
from lapa2_ext.evaluation.shares import Watcher, predicted_share

PROMPT = left_padded([[1, 5, 6, 7, 20]] * 2)


@pytest.mark.parametrize("schedule", [LengthAware(0), LengthAware(1), ShareFloor(0.5)], ids=str)
def test_the_curve_is_the_mean_of_the_returned_weights(schedule):
    model, watcher = tiny("llama"), Watcher(128, torch.device("cpu"))
    with steer(model, spans=at((1, 4)), schedule=watcher.watching(schedule)):
        run(model, PROMPT)
    with steer(model, spans=at((1, 4)), schedule=schedule):
        steps = run(model, PROMPT, output_attentions=True).attentions[1:]
    lengths, shares, size = watcher.curve()
    assert (lengths, size) == ([*range(6, 15)], 3)
    expected = [torch.stack(layers)[..., 1:4].sum(-1).mean().item() for layers in steps]
    assert shares == pytest.approx(expected, abs=1e-5)


def test_the_prediction_holds_when_all_logits_are_equal():
    model, watcher = tiny("llama"), Watcher(128, torch.device("cpu"))
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data.zero_()
    with steer(model, spans=at((1, 4)), schedule=watcher.watching(LengthAware(0.5))):
        run(model, PROMPT)
    lengths, shares, _ = watcher.curve()
    assert shares == pytest.approx([predicted_share(length, 3, 0.5) for length in lengths])
