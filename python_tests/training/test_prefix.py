import pytest
import torch
from support.models import FAMILIES, Recorder, number_tokenizer, oracle_logits, tiny

from lapa2_ext import PrefixTuning, generate
from lapa2_ext.training.passages import Example, telling_passages
from lapa2_ext.training.prefix import PrefixLearner

TOKENIZER = number_tokenizer()
EXAMPLES = [Example([20, 21, 22], 1), Example([*range(30, 45)], 0)]


def token_loss(logits, targets):
    return -logits.log_softmax(-1)[range(len(targets)), targets].mean()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("contrastive", [False, True])
def test_the_first_loss_is_that_of_the_labels_name_as_a_text(family, contrastive):
    model, labels = tiny(family), [5, 6, 7]
    learner = PrefixLearner(model, TOKENIZER, list(map(str, labels)), 3, contrastive)
    losses = learner(EXAMPLES)
    for loss, (ids, label) in zip(losses, EXAMPLES, strict=True):
        logits = [oracle_logits(model, [1, y, y, y, ids[0]], ids[1:], []) for y in labels]
        n = torch.stack([token_loss(z, ids[1:]) for z in logits])
        expected = 0.8 * n[label] + 0.2 * (n[label] + (-n).exp().sum().log())
        assert loss.item() == pytest.approx(float(expected if contrastive else n[label]), abs=1e-4)
    losses.sum().backward()
    assert learner.mlp[-1].weight.grad.any()
    assert all(weight.grad is None for weight in model.parameters())


def test_generation_sees_the_prefix_that_training_saw():
    model, seen = tiny("llama"), Recorder()
    learner = PrefixLearner(model, TOKENIZER, ["5", "6"], 4, contrastive=False)
    torch.nn.init.normal_(learner.mlp[-1].weight, std=0.1)
    method = PrefixTuning(learner.prefixes()[1])
    options = {"alpha": 0, "max_new_tokens": 8, "logits_processor": [seen]}
    (result,) = generate(model, TOKENIZER, "20", method=method, **options)
    trained = learner([Example([20, *result.token_ids], 1)]).item()
    assert trained == pytest.approx(token_loss(seen.scores[0], result.token_ids).item(), abs=1e-4)


def test_a_long_text_is_cut_to_the_sentence_that_tells_its_label(gpt2):
    tokenizer, plot = gpt2[1], " A man buys a boat."
    verdicts = [" It is really very bad.", " It is really very good."]
    texts = [plot * (i % 3) + verdicts[i % 2] + plot * 2 for i in range(30)] + ["Short. Bad."]
    examples = [Example(tokenizer.encode(text), i % 2) for i, text in enumerate(texts)]
    passages = telling_passages(examples, tokenizer, 6)
    assert [tokenizer.decode(ids) for ids, _ in passages] == [*verdicts * 15, "Short. Bad."]
