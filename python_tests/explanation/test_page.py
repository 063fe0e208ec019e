"""The page of a long chat in a browser, at a phone's width and a laptop's, in light and dark."""

import pytest
from support.browser import opened
from support.explanations import part

from lapa2_ext import Explanation

FAMILY = ["👩", "", "\u200d", "👧"]  # one character
TOKENS = [*FAMILY, *(f" word{i}" for i in range(90))]
COUNT = 46  # of parts. Token i depends on part i % COUNT, and attends to the next


def column(number, value, otherwise):
    return [value if i % COUNT == number else otherwise for i in range(len(TOKENS))]


PARTS = [
    part(
        f"Sentence {i} is about as long as a rule of a real assistant.",
        column(i, 6, -0.0004),
        "system" if i < 30 else "user",
        column((i - 1) % COUNT, 0.2, 0.001),
    )
    for i in range(COUNT)
]
FOUND = Explanation(
    *(PARTS, TOKENS, "".join(TOKENS), "Plain.", -0.01, -3.0, "RuleGain at boost 1", None),
    *("the-model", "length", "stop", 1, [], None),
)
IS_SEEN = """x => {
  const box = x.getClientRects()[0];
  return x.contains(document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2));
}"""
CONTRAST = """x => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ink = luminance(getComputedStyle(x).color);
  const paper = luminance(getComputedStyle(x.closest(".part")).backgroundColor);
  return Math.max(ink / paper, paper / ink);
}"""


@pytest.fixture(
    scope="module", params=[(390, "dark"), (390, "light"), (1280, "dark"), (1280, "light")], ids=str
)
def page(request, tmp_path_factory):
    FOUND.save(path := tmp_path_factory.mktemp("page") / "why.html")
    width, scheme = request.param
    options = {"viewport": {"width": width, "height": 700}, "color_scheme": scheme}
    with opened(path, has_touch=width < 500, **options) as (page, _, errors):
        page.choose = lambda x: x.tap() if width < 500 else x.click()
        yield page
    assert not errors


def brightest(page, selector):
    lights = page.locator(selector).evaluate_all(
        "all => all.map(x => +x.style.getPropertyValue('--light'))"
    )
    return lights.index(max(lights))


def word(page, number):
    return page.locator(".token").nth(1 + number)


@pytest.mark.parametrize(("view", "offset"), [("attention", 1), ("effect", 0)])
def test_the_brightest_part_is_seen_with_its_token_and_can_be_read(page, view, offset):
    page.choose(page.locator(f"input[value={view}]"))
    for number in (0, 41, 89):
        page.choose(word(page, number))
        expected, first = (
            (len(FAMILY) + number + offset) % COUNT,
            page.locator("#strongest bdi").first,
        )
        assert (
            brightest(page, ".part") == expected and f"Sentence {expected} " in first.text_content()
        )
        assert first.evaluate(IS_SEEN) and word(page, number).evaluate(IS_SEEN)
    for text in page.locator(".part").nth(expected).locator(".text, .figures").all():
        assert text.evaluate(CONTRAST) >= 4.5


def test_a_choice_stays(page):
    for _ in range(2):
        page.choose(word(page, 7))
    word(page, 20).hover()
    page.mouse.wheel(0, 600)
    assert page.locator("[aria-selected=true]").all_text_contents() == [" word7"]
    page.choose(page.locator(".part").nth(40))
    assert brightest(page, ".token") == 40 - len(FAMILY) + 1
    assert page.locator("#strongest bdi").first.evaluate(IS_SEEN)


def test_the_keyboard(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.locator("[aria-selected=true]").text_content()

    page.choose(word(page, 3))
    assert press("Home") == "".join(FAMILY) and press("ArrowRight") == " word0"
    assert press("End", "ArrowLeft") == " word88" and "Sentence" in press("Tab")
    assert "Sentence 1 " in press("Home", "ArrowDown")


def test_nothing_is_cut_tiny_or_said_thirty_times(page):
    text = page.locator("body").inner_text()
    assert "-0.0" not in text and text.count("gain 1.20") == 1
    assert "the-model" in text and "cut off at the limit" in text and "logarithmic" in text
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    sizes = page.locator(".text").evaluate_all(
        "all => all.map(x => [x.clientWidth, x.scrollHeight - x.clientHeight])"
    )
    assert all(width > 300 and hidden <= 2 for width, hidden in sizes)
    assert all(x.bounding_box()["height"] >= 12 for x in page.locator("svg text").all())
