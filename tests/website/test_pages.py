import re
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

import minitransformer as mt
from tests.website.conftest import SITE
from website import build, glossary


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.undescribed = {""}, [], 0
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.ids.add(attributes.get("id"))
        self.links += [(tag, attributes[name]) for name in ("href", "src") if name in attributes]
        self.undescribed += tag == "img" and not attributes.get("alt")


def faults_in(folder):
    pages = {path.resolve(): Page(path) for path in folder.rglob("*.html")}
    assert pages
    for path, page in pages.items():
        yield from [f"{path.name} has an image with no alt text"] * page.undescribed
        for tag, link in page.links:
            url = urlsplit(link)
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if url.netloc and tag != "a":
                yield f"{path.name} loads {link}"
            elif (
                not url.scheme and (not target.is_relative_to(folder) or not target.exists())
            ) or (not url.scheme and target in pages and url.fragment not in pages[target].ids):
                yield f"{path.name} links to {link}"


def test_every_link_leads_somewhere_and_nothing_comes_from_another_host():
    assert list(faults_in(SITE)) == []
    styles = "".join(path.read_text("utf-8") for path in SITE.rglob("*.css"))
    assert not re.search(r"(url\(|@import)\s*['\"]?(https?:)?//", styles)


def test_that_check_can_fail(tmp_path):
    planted = '<a href="no"><a href="#no"><a href="/"><script src="//a.example/b"></script><img>'
    (tmp_path / "index.html").write_text(planted)
    assert len(list(faults_in(tmp_path))) == 5


def test_a_dead_link_fails_the_build_and_other_files_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(
        build, "gather", lambda pages, _: build._write(pages / "index.md", "# A\n[b](b.md)")
    )
    with pytest.raises(SystemExit, match="1"):
        build.build(tmp_path / "site")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="left alone"):
        build.build(tmp_path)


def test_every_page_of_the_manual_and_every_public_name_is_there():
    for path in [*build.ROOT.glob("docs/*.md"), *build.ROOT.glob("lessons/*.md")]:
        assert (SITE / path.relative_to(build.ROOT)).with_suffix(".html").exists()
    assert {f"minitransformer.{name}" for name in mt.__all__} <= Page(SITE / "api.html").ids


def test_every_file_that_the_architecture_page_names_opens():
    text = (SITE / "docs/architecture.html").read_text("utf-8")
    unlinked = re.sub(r"<a .*?</a>", "", text, flags=re.DOTALL)
    assert text.count(".py.html") > 50
    assert re.findall(r"[\w/]+\.py\b", unlinked) == []


def test_the_front_page_has_something_to_play_with_and_a_way_in_for_each_reader(page, address):
    page.goto(address)
    expect(page.get_by_role("button", name="weeks")).to_be_in_viewport()
    page.get_by_role("button", name="Monday").click()
    expect(page.get_by_role("status")).to_contain_text("skip 6 of the 16 tokens, and must read 10")
    expect(page.locator(".words .computed")).to_have_count(10)
    for reader, target in [("reads are 0", "13_reads"), ("I teach", "instructors")]:
        assert target in page.locator(".ways li", has_text=reader).inner_html()
    page.locator("article").get_by_role("link", name="Start lesson 1").click()
    expect(page.locator("h1")).to_contain_text("What does attention compute?")


@pytest.mark.parametrize("lesson", build.LESSONS)
def test_a_lesson_asks_for_nothing_that_needs_a_kernel_and_links_to_its_problems(lesson):
    path = (SITE / lesson).with_suffix(".html")
    text, links = path.read_text("utf-8"), [link for _, link in Page(path).links]
    assert not re.search(r"Shift\+Enter|remove the #|[Rr]un (this|the) cell|not attempted", text)
    assert "A solution to" in text
    assert any(re.fullmatch(r"problems\.html#[\w-]+", link) for link in links)
    assert any(link.startswith("glossary.html#term-") for link in links)


@pytest.mark.parametrize(
    "name", ["index", "run", "api", "docs/performance", *(n[:-6] for n in build.LESSONS)]
)
def test_it_fits_a_phone_and_its_formulas_are_drawn(page, address, name):
    page.goto(f"{address}{name}.html")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    clipped = (
        "all => all.filter(each => each.scrollWidth > each.clientWidth).map(e => e.textContent)"
    )
    assert page.locator(".formula").evaluate_all(clipped) == []
    assert "\\" not in "".join(page.locator("article math").all_text_contents())
    prose = page.locator("article p, article math").all_text_contents()
    assert not [text for text in prose if re.search(r"\\[a-z]{3}|\$[a-zA-Z\\]", text)]


def test_a_phone_gets_a_figures_panels_in_one_column(page, address):
    page.goto(f"{address}lessons/01_attention.html")
    box = page.locator("picture img").first.bounding_box()
    assert box["height"] > 2 * box["width"]


@pytest.mark.parametrize(
    ("query", "title", "words"),
    [
        ("quantize", "Can the cache be smaller", "is to round numbers"),
        ("sliding window", "Why does my new model", "which are its sliding window"),
        ("PagedAttention", "How does one device", "KVCache is made at its full capacity"),
        ("cached_tokens", "Why are my reads 0", "usage"),
        ("GQA", "What is in a transformer", "There are nine heads"),
        ("disk_ttl", "Smaller caches", "disk_ttl"),  # which is no term of the glossary
    ],
)
def test_a_search_opens_at_the_place(page, address, query, title, words):
    page.goto(f"{address}search.html?q={query}")
    page.locator("#search-results li:nth-child(-n+4) a", has_text=title).first.click()
    expect(page.locator("article p", has_text=words).first).to_be_in_viewport()


def test_every_row_of_the_glossarys_terms_is_read():
    text = (build.ROOT / "lessons/glossary.md").read_text("utf-8")
    assert len(glossary.terms(text)) == text.split("## Terms")[1].count("\n| ") - 1
