"""The three things to play with, by keyboard alone."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from minitransformer.course.published import PUBLISHED
from tests.checkpoint_files import write_json
from tests.helpers import run
from website import build, recording, weighing
from website.weighing import TIMES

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


def test_at_every_step_the_slots_add_up_to_the_engines_own_counts(page, address):
    says, story, run = opened(page, address, "engine"), [], recorded("engine")
    page.keyboard.press("Tab")

    def slots(selector):
        return page.locator(f".slot{selector}").count()

    for number, step in enumerate(run["steps"], start=1):
        expect(says).to_contain_text(f"Step {number} of")
        story.append(says.inner_text() + page.locator(".pages").inner_text())
        totals = list(map(int, re.findall(r"\d+", page.locator(".totals").inner_text())))
        assert totals == [slots(""), slots(".stored"), 40, slots(".running"), slots(".empty")]
        assert slots("") == 4 * run["pages"] == totals[1] + totals[3] + totals[4]
        assert slots(".stored") == step["stored"] <= 40
        assert slots(".evicted") == step["evicted"]
        assert slots(".evicted.stored") == 0
        assert slots(".shared") + slots(".copied") == step["reused"]
        filled = page.locator("#play .page").evaluate_all(
            "all => all.map(each => each.querySelectorAll('.stored, .running').length)"
        )
        for request in step["requests"]:
            assert sum(filled[each] for each in request["table"]) == request["length"]
        assert {str(n) for n, count in enumerate(filled) if count} <= step["holders"].keys()
        assert "" not in page.locator(".slot:not(.empty) span").all_inner_texts()
        expect(page.locator(".tree div")).to_have_count(len(step["tree"]))
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.keyboard.press("ArrowRight")
    for event in ("B shares 2 pages and copies 3", "A, B, store", "A ends", "evicts", "E shares"):
        assert event in "".join(story)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(says).to_contain_text(f"Step {len(story) - 1} of")


def test_the_engines_buttons_stay_in_reach_on_a_phone(page, address):
    opened(page, address, "engine")
    page.locator("#play .page").last.scroll_into_view_if_needed()
    expect(page.get_by_role("button", name="Next")).to_be_in_viewport(ratio=1)


def test_weighing_gives_what_the_size_command_does(page, address, tmp_path):
    says, sums = opened(page, address, "weigh"), page.locator(".sums")
    expect(sums).to_contain_text(f"8 heads {TIMES} (128 + 128) numbers {TIMES} 2 bytes = 4,096")
    for key in ["ArrowDown", "Tab", "ArrowDown", "Tab", "ArrowDown"]:  # Gemma, 16,384, int8
        page.keyboard.press(key)
    write_json(tmp_path / "config.json", PUBLISHED["Gemma 3 27B"])
    options = "--context", "16384", "--kv-dtype", "int8", "--memory", "26GB", "--json"
    size = json.loads(run("size", str(tmp_path), *options)[1])
    expect(says).to_contain_text(f"takes {weighing.shown(size['sequence_bytes'])}")
    expect(says).to_contain_text(f"54 GB, which leaves room for {size['sequences']} users")
    expect(page.locator(".bar .reused")).to_have_count(size["sequences"])
    page.get_by_label("Model", exact=True).select_option("SmolLM2-135M")
    expect(says).to_contain_text("can take only 8,192 tokens")
    page.get_by_label("Model", exact=True).select_option("DeepSeek-V3")
    expect(says).to_contain_text("more than this device has")
    expect(page.get_by_label("Tokens in a conversation")).to_have_value("16,384")


def test_every_sum_that_is_shown_is_right_and_they_add_up_to_the_whole():
    def value(sum_):
        return eval(re.sub(r"[^\d+()*]", "", sum_.replace(TIMES, "*")))

    models = weighing.table()["models"].values()
    for one in (each for m in models for by_size in m["sequences"].values() for each in by_size):
        total = 0
        for what, line in one["sums"]:
            left, right = line.split(" = ")
            is_one_token = what.startswith("A token")
            assert right == (
                f"{value(left):,} bytes" if is_one_token else weighing.shown(value(left))
            )
            total += 0 if is_one_token else value(left)
        assert total == one["bytes"]


@pytest.mark.parametrize("name", ["edit", "engine", "weigh"])
def test_after_back_the_controls_and_the_page_are_as_they_were_left(page, address, name):
    def shown():
        values = page.locator("#play :is(input, select)").evaluate_all("a => a.map(e => e.value)")
        return says.inner_text(), values

    says = opened(page, address, name)
    at_first = shown()
    for key in ["ArrowDown", "Tab", "Tab", "Enter"] if name != "weigh" else ["ArrowDown"]:
        page.keyboard.press(key)
    left_as = shown()
    page.locator("h1 .headerlink").dispatch_event("click")  # which changes the address
    assert shown() == left_as
    page.locator("article").get_by_role("link", name="Lesson").first.click()
    page.wait_for_url("**/lessons/*")
    page.go_back()
    expect(says).to_have_text(left_as[0])
    assert shown() == left_as != at_first
    page.goto(f"{address}play/{name}.html?step=x&model=x&word=99")
    expect(says).to_have_text(at_first[0])


@pytest.mark.parametrize(("name", "word"), [("edit", "library"), ("engine", "town")])
def test_a_prompts_text_stays_text(page, address, name, word):
    def with_markup(route):
        data = json.loads(json.dumps(recorded(name)).replace(word, MARKUP))
        own, html = build.playground_html(recorded(name)), route.fetch().text()
        assert own in html
        route.fulfill(body=html.replace(own, build.playground_html(data)), content_type="text/html")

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
