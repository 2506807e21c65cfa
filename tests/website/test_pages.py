import re
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest

import minitransformer as mt
from lessons import build as lessons
from tests.website.conftest import SITE
from website import build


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


def test_one_setting_gives_the_colab_links_and_the_set_up_cell(tmp_path, monkeypatch):
    for address in ("", "https://github.com/some/course.git"):
        build.gather(tmp_path, address)
        link = "colab.research.google.com/github/some/course/blob/main/lessons/01_attention.ipynb"
        text = (tmp_path / build.LESSONS[0]).read_text("utf-8")
        assert (link in text) == ("colab.research" in text) == bool(address)
        monkeypatch.setattr(lessons, "repository", lambda address=address: address)
        assert (
            f'REPOSITORY = "{address}"' in lessons.from_source(lessons.SOURCES[0]).cells[1].source
        )


@pytest.mark.parametrize(
    "name", ["index", "api", "docs/performance", *(n[:-6] for n in build.LESSONS)]
)
def test_it_fits_a_phone_and_its_formulas_are_drawn(page, address, name):
    page.goto(f"{address}{name}.html")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    prose = page.locator("article p, article math").all_text_contents()
    assert not [text for text in prose if re.search(r"\\[a-z]{3}|\$[a-zA-Z\\]", text)]


def test_search_and_downloading_a_notebook(page, address):
    page.goto(f"{address}search.html?q=perplexity")
    page.locator("#search-results a", has_text="Can the cache be smaller").first.click()
    with page.expect_download() as download:
        page.get_by_text("Download this notebook").click()
    assert (
        download.value.path().read_bytes() == (build.ROOT / "lessons/11_smaller.ipynb").read_bytes()
    )
