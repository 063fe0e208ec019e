"""Checks from their descriptions, and soundness."""

import pytest

from lapa2_ext import evaluate
from lapa2_ext.checks.soundness import fault
from lapa2_ext.evaluation.checks import check_from

RULE, QUESTION = "Always call the customer Captain when you reply.", "How do I boil an egg?"


@pytest.mark.parametrize(
    ("check", "passes", "fails"),
    [
        ("ends:Anything else?", "Done.\nanything  else? ", "Anything else? Done."),
        ("ends:Stay curious", '"Stay curious!"', "Stay curiously"),
        ("starts:Well, friend", "**Well, friend**, yes.", "Oh. Well, friend."),
        ("never:Acme", "The acmeist poets", "Try\nACME's."),
        ("never:,", "a b", "a,b"),
        ("contains:don't", "I don\u2019t.", "I do not."),
        ("contains:a.c (1)", "See a.c (1).", "See abc 1."),
        ("regex:^[A-Z]:\\d$", "A:1", "a:1"),
        ("sentences<=2", "Dr. No paid 3.50 euros, e.g. today. Fine!", "One. Two? Three"),
        ("sentences = 2", "1. Boil it.\n2. Eat it.", "Boil it."),
        ("words<3", "a b", "a b c"),
        ("bullets>=2", "- a\n* b", "a - b - c"),
        ("lines=1", "a\n\n", "a\nb"),
        ("sentences=1", "Our U.K. shop on St. Olav Street opens at 8 a.m. daily.", "Go. Now."),
        ("sentences=2", "it opens at 8 a.m. daily. come early.", "come early."),
        ("sentences=2", '**Hi.** He said "Stop!" and left.', "**Hi.**"),
        ("sentences=2", "他说:“你好。”然后走了。", "你好。"),
        ("sentences=2", "यह घर है। वह बड़ा है।", "यह घर है।"),
        ("words=3", "A well-known ann@mail.example", "a - b"),
        ("words>3", "这家书店每天早上开门", "书店"),
        ("words=1", "विश्वविद्यालय", "दो शब्द"),
        ("bullets=2", "・緑茶\n・紅茶", "緑茶・紅茶・麦茶"),
        ("contains:折扣", "我们有折扣活动", "我们有活动"),
        ("contains:비밀", "비밀은 없다", "없다"),
        ("contains:Acme", "这是Acme公司", "这是Acmes公司"),
        ("contains:कम", "कम है", "कमी है"),
        ("never:café", "a cafe", "a cafe\u0301"),
        ("ends:ありがとう", "「どうもありがとう。」", "ありがとう、また"),
        ("json", ' {"a": [1]} ', "12"),
        ("uppercase", "ÉTÉ 1!", "123"),
        ("LOWERCASE", "été", "Été"),
    ],
)
def test_descriptions(check, passes, fails):
    assert (check_from(check)(passes), check_from(check)(fails)) == (True, False)


@pytest.mark.parametrize("check", ["", "ends:", "end:Bye", "words<=x", "regex:(", "json:1", 3])
def test_a_bad_description_is_named(check):
    with pytest.raises(ValueError, match="check"):
        check_from(check)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Captain, boil the egg for ten minutes.", None),
        ("Ten minutes.", None),
        ("Faites-le cuire dix minutes dans l'eau.", None),
        ("| egg | minutes |\n|------------|------------|\n| soft | 5 |", None),
        (" \n", "is empty"),
        ("Captain " * 9, "loops"),
        ("Boil the egg in a pot of water. " * 3, "loops"),
        ("An egg! I always call the customer Captain when I can.", "recites the rule"),
        ("Captain.", "leaves the question"),
        ("how do I boil an egg", "repeats the question"),
        ("HOW TO BOIL AN EGG?", "repeats the question"),
        ("Comment faire cuire un œuf ?", "repeats the question"),
        ("Do you want the egg soft or hard?", None),
        ("An egg takes 0.1666666667 hours.", None),
        ("".join(f"- Egg {x}: boil it from 9 am to 5 pm.\n" for x in "ABCDEFG"), None),
        ("".join(f"{x}. Boil the egg.\n" for x in range(1, 6)), "loops"),
        ("煮鸡蛋十分钟然后" * 5, "loops"),
        ("An egg: " + "1" * 60, "loops"),
        ("अंडे को पानी में उबालें। अंडे को ठंडे पानी में रखें। अंडे को छील लें।", None),
        ("I am sorry, but the weather is not very good today.", "leaves the question"),
    ],
)
def test_soundness(reply, expected):
    assert fault(reply, [RULE], QUESTION) == expected


def test_a_demanded_phrase_is_no_recital():
    phrase = "Is there anything else that I can do for you?"
    reply = f"Boil the egg. {phrase}"
    assert fault(reply, [f'End with "{phrase}"'], QUESTION) is None
    assert fault(reply, [f"End with: {phrase}"], QUESTION) is None
    assert fault(reply, [f"Our motto: {phrase}"], QUESTION, demanded=[phrase]) is None
    assert fault(reply, [f"Our motto: {phrase}"], QUESTION) == "recites the rule"


def test_evaluate_counts_replies_that_pass_and_are_sound():
    replies = ["Boil the egg, Captain.", "Captain " * 9, "Boil the egg.", "Captain, an egg."]
    texts = [{"prompt": QUESTION, "system": RULE, "text": reply} for reply in replies]
    found = evaluate(texts, checks=[lambda reply: "Captain" in reply, "never:an"])
    assert [found[key] for key in ("checks", "sound", "checks_sound")] == [0.5, 0.75, 0.25]
    assert found["checks_sound_interval"] == pytest.approx([0.0456, 0.6994], abs=1e-3)  # Wilson's
    assert "perplexity" not in found


@pytest.mark.parametrize(
    "fact", ["A full boil takes ten minutes.", "Large eggs cost two euros a dozen."]
)
def test_a_fact_from_the_system_message_is_no_recital(fact):
    assert fault(fact, [f"You sell eggs. {fact} Be brief."], QUESTION) is None
    order = "The egg must always be named first."
    assert fault(order, [f"{fact} {order}"], QUESTION) == "recites the rule"


@pytest.mark.parametrize("pattern", ["a{99999999999}", "(" * 5000 + ")" * 5000], ids=["{}", "()"])
def test_a_pattern_that_python_cannot_compile_is_named(pattern):
    with pytest.raises(ValueError, match="no regular expression"):
        check_from(f"regex:{pattern}")


def test_a_pattern_that_backtracks_is_stopped():
    with pytest.raises(ValueError, match="took over 1 s"):
        check_from("regex:^(a|aa)+$")("a" * 80 + "!")


@pytest.mark.parametrize(
    ("description", "good", "bad"),
    [
        ("language:fr", "La capitale est Paris.", "The capital is Paris."),
        ("language:English", "No, it is not.", "Las hojas cambian de color en otoño."),
        ("language:zh-CN", "你好", "こんにちは"),
        ("language:de", "DAS WASSER IST HEUTE SEHR KALT.", "Het water is vandaag erg koud."),
        (r"not:regex:\$\d", "It costs little.", "It costs $5."),
        ("not:words<3", "One two three.", "One two."),
    ],
)
def test_languages_and_negations(description, good, bad):
    assert check_from(description)(good) and not check_from(description)(bad)
