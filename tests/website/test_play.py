"""The three things to play with, by keyboard alone."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from minitransformer.course.published import PUBLISHED
from tests.checkpoint_files import write_json
from tests.helpers import run
from website import build, recording

MARKUP = "</script><img src=x onerror=alert(1)>"


def recorded(name):
    return json.loads((recording.FOLDER / f"{name}.json").read_text())


def opened(page, address, name):
    page.goto(f"{address}play/{name}.html")
    page.locator("#play :is(button, select)").first.focus()
    return page.get_by_role("status")


def test_the_recordings_are_what_the_package_gives():
    fresh = json.loads(json.dumps(recording.recordings()))
    assert fresh["engine"] == recorded("engine"), "run `python -m website.recording`"
    for now, then in zip(fresh["edit"]["edits"], recorded("edit")["edits"], strict=True):
        first, second = (
            np.array([list(map(int, r)) for r in each.pop("levels")]) for each in (now, then)
        )
        assert now == then
        assert ((first == 0) == (second == 0)).all()
        assert abs(first - second).max() <= 1  # another CPU may round a shade the other way


def test_changing_a_word(page, address):
    says = opened(page, address, "edit")
    for key in ["Tab"] * 6 + ["Enter"]:
        page.keyboard.press(key)
    expect(says).to_contain_text("“Monday” is now “Friday”. The engine reuses 6 of the 16")
    # All 30 layers of the 6 words before it, and layer 0 of the 9 after.
    expect(page.locator(".map .reused")).to_have_count(6 * 30 + 9)
    page.keyboard.press("Space")
    expect(page.locator(".map .computed")).to_have_count(0)


def test_stepping_through_the_engine(page, address):
    says, story = opened(page, address, "engine"), []
    page.keyboard.press("Tab")
    for step in recorded("engine")["steps"]:
        story.append(says.inner_text() + page.locator(".pages").inner_text())
        expect(page.locator(".pages > :not(.free)")).to_have_count(len(step["pages"]))
        expect(page.locator(".tree div")).to_have_count(len(step["tree"]))
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.keyboard.press("ArrowRight")
    for event in ("B finds", "A, B, store", "a token for A, B", "A ends", "evicts", "E finds"):
        assert event in "".join(story)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(says).to_contain_text(f"Step {len(story) - 1} of")


def test_weighing_gives_what_the_size_command_does(page, address, tmp_path):
    says = opened(page, address, "weigh")
    expect(says).to_contain_text("131,072 bytes")
    for key in ["ArrowDown", "Tab", "ArrowDown", "Tab", "ArrowDown"]:  # Gemma, 16,384, int8
        page.keyboard.press(key)
    write_json(tmp_path / "config.json", PUBLISHED["Gemma 3 27B"])
    options = "--context", "16384", "--kv-dtype", "int8", "--memory", "26GB", "--json"
    size = json.loads(run("size", str(tmp_path), *options)[1])
    expect(says).to_contain_text(f"adds {size['bytes_per_token']:,} bytes")
    expect(says).to_contain_text(f"54.0 GB, which leaves room for {size['sequences']} users")
    expect(page.locator(".bar .reused")).to_have_count(size["sequences"])
    page.get_by_label("Model", exact=True).select_option("DeepSeek-V3")
    expect(says).to_contain_text("more than this device has")


@pytest.mark.parametrize(("name", "word"), [("edit", "library"), ("engine", "town")])
def test_a_prompts_text_stays_text(page, address, name, word):
    def with_markup(route):
        data = json.loads(json.dumps(recorded(name)).replace(word, MARKUP))
        own, html = build.playground_html(name, recorded(name)), route.fetch().text()
        assert own in html
        route.fulfill(
            body=html.replace(own, build.playground_html(name, data)), content_type="text/html"
        )

    page.route(f"**/{name}.html", with_markup)
    opened(page, address, name)
    expect(page.locator("#play")).to_contain_text(MARKUP)
    expect(page.locator("#play img")).to_have_count(0)


@pytest.mark.parametrize("scheme", ["dark", "light"])
@pytest.mark.parametrize("name", ["edit", "engine", "weigh"])
def test_the_controls_are_legible_on_a_phone_in_either_theme(page, address, name, scheme):
    def brightness(colour):
        return np.mean(list(map(int, re.findall(r"\d+", colour)[:3])))

    page.emulate_media(color_scheme=scheme)
    opened(page, address, name)
    style = "[getComputedStyle(document.activeElement)].flatMap(s => [s.color, s.backgroundColor])"
    ink, ground = map(brightness, page.evaluate(style))
    assert (ink - ground) * (1 if scheme == "dark" else -1) > 150
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
