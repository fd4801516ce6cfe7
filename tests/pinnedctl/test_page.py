"""The report as Chromium shows it."""

from pathlib import Path

import dumps
from browser import chromium
from dumps import MIB
from tool import main, output

SHADES = ["in-use", "pending", "graph", "quarantined", "cached"]
# How many of a grid of points on the first map each layer covers. The browser follows the clipping when it hit-tests.
COVERAGE = """{
    const map = document.querySelector('.map'), hits = {};
    map.scrollIntoView();
    const {left, top, width, height} = map.getBoundingClientRect();
    for (let x = 0.5; x < 320; x++) for (let y = 0.5; y < 26; y += 2) {
        const under = document.elementsFromPoint(left + width * x / 320, top + y);
        for (const layer of under.filter(each => each.matches('.map > div')))
            hits[layer.className] = (hits[layer.className] || 0) + 1 / (320 * 13);
    }
    hits
}"""
# The brightness of the cards, and the least contrast that any text has with them, as WCAG defines both.
CONTRAST = """{
    const linear = part => part <= 10 ? part / 3294 : ((part / 255 + 0.055) / 1.055) ** 2.4;
    const brightness = colour => colour.match(/[\\d.]+/g).slice(0, 3)
        .reduce((sum, part, place) => sum + linear(+part) * [0.2126, 0.7152, 0.0722][place], 0.05);
    const card = brightness(getComputedStyle(document.querySelector('section')).backgroundColor);
    const inks = [...document.querySelectorAll('main *')].map(each => brightness(getComputedStyle(each).color));
    [card, Math.min(...inks.map(ink => Math.max(ink / card, card / ink)))]
}"""


def page(dump: dumps.Json) -> Path:
    output("report", dumps.save(dump))
    return Path("dump.html")


def test_page_draws_each_state_in_proportion_and_gives_its_figures() -> None:
    blocks = [("in_use", 24), ("free", 12), ("pending", 16), ("graph", 6), ("free", 4), ("quarantined", 2)]
    shares = dict(zip(SHADES, [24 / 64, 16 / 64, 6 / 64, 2 / 64, 16 / 64], strict=True))
    with chromium() as tab:
        tab.show(page(dumps.process(dumps.pool("ring", ((state, size * MIB) for state, size in blocks)))))
        covered = tab.evaluate(COVERAGE)
        assert all(abs(covered[shade] - shares[shade]) < 0.01 for shade in SHADES), covered
        assert tab.texts("#summary b") == ["64 MiB", "24 MiB", "16 MiB", "6 MiB", "2 MiB", "16 MiB"]
        assert tab.texts("#pools td") == ["64 MiB", "", "24 MiB", "16 MiB", "6 MiB", "2 MiB", "16 MiB", "25%"]
        assert tab.texts(".map title")[2] == "Waiting on the GPU: 16 MiB at 0x7f0002400000"
        assert tab.texts(".notes b") == ["2 MiB is in quarantine."]


def test_page_shows_one_small_quarantined_block_among_a_hundred_thousand() -> None:
    blocks = [("in_use", 4096), ("in_use", 4096), ("in_use", 4096), ("free", 4096)] * 25_000
    blocks.insert(1000, ("quarantined", 256))
    with chromium() as tab:
        tab.show(page(dumps.process(dumps.pool("tokens", blocks))))
        covered = tab.evaluate(COVERAGE)
        assert 0 < covered["quarantined"] < 0.01 and abs(covered["in-use"] - 0.75) < 0.06, covered
        assert tab.evaluate("document.querySelectorAll('*').length") < 500
        assert tab.texts(".notes b")[1] == "97.65 MiB of cached memory is fragmented."


def test_page_shows_pool_names_as_text() -> None:
    shown = {name: name for name in dumps.NAMES} | {
        "a\u202etxt.\u2066b\u200b": "a\\u{202e}txt.\\u{2066}b\\u{200b}",
        "\0\x1b[2J\r\n\x85\\n": "\\0\\u{1b}[2J\\r\\n\\u{85}\\\\n",
        "é" * 5000: "é" * 100 + "…",
    }
    with chromium() as tab:
        tab.show(page(dumps.process(*(dumps.pool(name, [("in_use", MIB)]) for name in shown))), width=360)
        assert tab.texts("h3") == tab.texts("#pools tbody th") == list(shown.values())
        assert tab.texts("script, img, bdi *") == [] and tab.evaluate("document.title").startswith("Pinned memory")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360


def test_page_is_readable_light_and_dark_wide_and_narrow() -> None:
    with chromium() as tab:
        for dump in dumps.process(), dumps.sample():
            for width, scheme in (1400, "light"), (1400, "dark"), (800, "light"), (360, "dark"):
                tab.show(page(dump), width, scheme)
                card, contrast = tab.evaluate(CONTRAST)
                assert (card > 0.5) == (scheme == "light") and contrast >= 4.5, (scheme, card, contrast)
                assert tab.evaluate("document.documentElement.scrollWidth") <= width
        hidden = "(({scrollWidth, clientWidth}) => scrollWidth - clientWidth)(document.querySelector('#pools .scroll'))"
        assert tab.evaluate(hidden) == 0
        # With the colours taken out, the shades still differ.
        pattern = "getComputedStyle(each).backgroundImage.replace(/rgba?\\(.*?\\)/g, '')"
        patterns = tab.evaluate(f"[...document.querySelectorAll('.legend .swatch')].map(each => {pattern})")
        assert len(set(patterns)) == len(SHADES), patterns


if __name__ == "__main__":
    main(globals())
