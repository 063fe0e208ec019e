import json

import pytest

from lapa2_ext import Air, Palette, PreAdd, generate

GENERATE = ["generate", "--model", "distilbert/distilgpt2", "--max-new-tokens", "8", "--seed", "0"]


@pytest.mark.parametrize(
    ("flags", "options", "fields"),
    [
        ("preadd --prefix Joy:", {"method": PreAdd("Joy:", 2)}, {"strength": 2}),
        ("preadd --prefix Joy: --strength -1", {"method": PreAdd("Joy:", -1)}, {"strength": -1}),
        (
            "air --prefix Joy: --against Fear: --against Anger: --anchor --reference-layout",
            {"method": Air("Joy:", ["Fear:", "Anger:"]), "anchor": True, "reference_layout": True},
            {"strength": 140, "against": ["Fear:", "Anger:"], "reference_layout": True},
        ),
        (
            "palette --prefix Joy: --prefix Hope: --against Fear: --weight 1 --weight 2 --weight 3",
            {"method": Palette(["Joy:", "Hope:"], "Fear:", [1, 2, 3])},
            {"prefix": ["Joy:", "Hope:"], "weights": [1, 2, 3]},
        ),
    ],
)
def test_flags_equal_the_class(lapa2, distilgpt2, flags, options, fields):
    code, out, _ = lapa2(*GENERATE, "--prompt", "It", "--samples", "2", "--method", *flags.split())
    expected = generate(
        *distilgpt2, "It", max_new_tokens=8, seed=0, num_return_sequences=2, **options
    )
    lines = [json.loads(line) for line in out.splitlines()]
    assert (code, [line["text"] for line in lines]) == (0, [result.text for result in expected])
    assert lines[0] | fields | {"method": flags.split()[0]} == lines[0]


def test_a_row_brings_its_own_prefix_to_a_method(lapa2, distilgpt2, tmp_path):
    rows = [{"prompt": "It", "prefix": "Joy:"}, {"prompt": "It", "prefix": "Great anger:"}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, out, _ = lapa2(*GENERATE, "--input", "in.jsonl", "--method", "preadd", "--greedy")
    for row, line in zip(rows, out.splitlines(), strict=True):
        method = PreAdd(row["prefix"])
        (alone,) = generate(*distilgpt2, "It", method=method, max_new_tokens=8, do_sample=False)
        assert json.loads(line)["text"] == alone.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--prefix A --against B",
            "--method prompt does not use --against; it is for air, palette",
        ),
        ("--prefix A --strength 0", "does not use --strength"),
        ("--prefix A --prefix B", "takes one --prefix"),
        ("--method prompt --prefixes f", "does not use --prefixes"),
        ("--method preadd --prefix A --against B", "does not use --against"),
        ("--method preadd", "needs --prefix"),
        ("--method air --prefix A", "needs a rival: --against"),
        ("--method air --prefix A --against B --weight 1", "does not use --weight"),
        ("--method air --prefix A --prefixes f", "--prefix or --prefixes, not both"),
        ("--method palette --prefix A --strength 2", "does not use --strength"),
        ("--method palette --prefix A --weight 1 --weight 2", "2 weights for 1 prefixes"),
        ("--method contrastive --prefix A", "does not use --prefix"),
        ("--method prefix-tuning", "needs --prefixes"),
        ("--prefix A --target good", "--target names a label of --prefixes"),
        ("--prefixes gone", "gone: No such file"),
    ],
)
def test_a_flag_that_does_not_fit_is_named_before_a_model_loads(lapa2, flags, message):
    code, out, err = lapa2("generate", "--model", "./none", "--prompt", "It", *flags.split())
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
