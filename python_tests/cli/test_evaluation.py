import json

import pytest

from lapa2_ext import Constant, HeadFloor, LengthAware, ShareFloor, evaluate, generate

RUN = ["--model", "distilbert/distilgpt2", "--prefix", "Very positive:", "--prompt", "It"]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--floor 0.4 --no-echo-guard", {"schedule": ShareFloor(0.4, echo_guard=False)}),
        ("--no-echo-guard", {"schedule": HeadFloor(echo_guard=False)}),
        ("--bias 3 --anchor-alpha 2", {"schedule": Constant(3), "anchor_alpha": 2}),
        ("--alpha 2 --echo-guard --anchor", {"schedule": LengthAware(2, True), "anchor_alpha": 2}),
    ],
)
def test_the_flags_of_a_schedule_equal_its_class(lapa2, distilgpt2, tmp_path, flags, options):
    lapa2(
        "generate", *RUN, "--max-new-tokens", "24", "--seed", "0", "--output", "o", *flags.split()
    )
    line = json.loads((tmp_path / "o").read_text())
    (result,) = generate(
        *distilgpt2, "It", prefix="Very positive:", max_new_tokens=24, seed=0, **options
    )
    assert (line["text"], line["alpha"]) == (result.text, None)
    assert line["schedule"].pop("name") == type(options["schedule"]).__name__
    assert type(options["schedule"])(**line["schedule"]) == options["schedule"]


def test_evaluate_reads_what_generate_wrote(lapa2, tmp_path):
    lapa2("generate", *RUN, "--max-new-tokens", "12", "--samples", "3", "--output", "o")
    command = [
        "evaluate",
        "o",
        "--metrics",
        "dist,echo",
        "--metrics",
        "accuracy",
        "--tokenizer",
        RUN[1],
    ]
    code, out, _ = lapa2(*command, "--json")
    figures = evaluate(tmp_path / "o", metrics=["accuracy", "dist", "echo"], tokenizer=RUN[1])
    assert (code, json.loads(out)) == (0, figures)
    assert f"{figures['dist2']:.4f}" in lapa2(*command)[1]


def test_compare_prints_a_table_and_draws_a_figure(lapa2, tmp_path):
    command = ["compare", *RUN, "--max-new-tokens", "8", "--samples", "2", "--bias", "3"]
    code, out, _ = lapa2(*command, "--target", "positive", "--output", "f.svg")
    rows = [line.split("│") for line in out.splitlines() if line.startswith(("│ no", "│ bias"))]
    plain, biased = (float(row[2].strip(" %")) for row in rows)
    assert code == 0 and biased > 2 * plain > 0
    assert all(word in (tmp_path / "f.svg").read_text() for word in ("bias 3", "accuracy", "share"))
    assert "--overwrite" in lapa2(*command, "--output", "f.svg")[2]
    assert "no label 'x'" in lapa2(*command, "--target", "x")[2]
