"""A CPU's recorded decode step, against the same step run by the model's own code."""

import pytest
import torch
from support.chats import NAMES, chat, letter_tokenizer
from support.models import FAMILIES, Recorder, tiny

from lapa2_ext import HeadFloor, Schedule, ShareFloor, generate
from lapa2_ext.engine.tape import Taped

pytestmark = pytest.mark.filterwarnings("ignore:from token")

CHATS = [chat("ABCD" * 10, "a", "cd", "EF"), chat("ABCD" * 10, "ab", "c", "GHHG")]
SETTINGS = [{}, {"guidance": 1}, {"schedule": HeadFloor(0.95)}, {"schedule": ShareFloor(0.95)}]
TOKENS = 24


def scores(model, **options):
    seen = Recorder()
    options |= {"max_new_tokens": TOKENS, "eos_token_id": [], "seed": 0, "logits_processor": [seen]}
    generate(model, letter_tokenizer(), CHATS, **options)
    return seen.scores


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_has_the_same_bits(family, options, steps):
    model = tiny(family, vocab_size=len(NAMES))
    replayed = scores(model, **options)
    assert len(steps) == 3 or family == "gpt_oss"  # whose choice of experts is read by the host
    assert torch.equal(replayed, scores(model, **options, disable_compile=True))


@pytest.mark.parametrize("kind", ["hook", "forward", "class", "schedule"])
def test_a_users_own_code_runs_in_every_step(kind):
    model, passes = tiny("llama", vocab_size=len(NAMES)), []
    layer = model.model.norm
    stock = layer.forward

    def counted(*args):
        passes.append(1)
        return stock(args[-1])

    class Observer(Schedule):
        def feedback(self, reading):
            passes.extend([1] * (reading.depth == 0))

    options = {"schedule": Observer(prefill=True)} if kind == "schedule" else {}
    if kind == "hook":
        layer.register_forward_hook(lambda *_: passes.append(1))
    elif kind == "forward":
        layer.forward = counted
    elif kind == "class":
        layer.__class__ = type("Counted", (type(layer),), {"forward": counted})
    scores(model, **options)
    assert len(passes) >= TOKENS


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.tolist()[0],
        lambda x: x * int(x[0]),
        lambda x: x * float(x.numpy()[0]),
        lambda x: x[x > 3].sum(),
        lambda x: torch.tensor([1.0, 2.0]).add_(x),
        lambda x: (x + 1).unsqueeze_(0) * 2,
        lambda x: torch.stack([x, -x]).T.reshape(-1).max(dim=0).values,
    ],
)
def test_nothing_that_a_step_reads_is_frozen(step):
    x = torch.zeros(2)
    taped = Taped(lambda: step(x), torch.nn.Identity().eval())
    for value in range(7):
        x.copy_(torch.tensor([value, 2 * value]))
        assert torch.equal(taped(), step(x))
