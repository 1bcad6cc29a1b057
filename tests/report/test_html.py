from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

import audiobench
from audiobench.result.answer import Finding
from tests.support.results import CORPUS, example_result

pytestmark = pytest.mark.plots

HOSTILE = '"><script>alert(1)</script><img src=x onerror=y> &amp; é'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_page_holds_its_plots_and_the_users_text_as_text():
    result = example_result(corpus=replace(CORPUS, path=HOSTILE), stage_ms={HOSTILE: 5.0})
    replace(result, command=HOSTILE, findings=[Finding("x", HOSTILE, [HOSTILE])]).save("out")
    page = Page("out/report.html")
    images = [b64decode(one["src"].removeprefix("data:image/png;base64,")) for tag, one in page.tags if tag == "img"]
    assert images == [Path(f"out/report-{name}.png").read_bytes() for name in ("stages", "waiting")]
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    assert page.text.count(HOSTILE) >= 5
    assert result.document().title in page.text


def test_another_page_is_never_overwritten():
    Path("report.html").write_text("theirs")
    with pytest.raises(audiobench.InputError, match=r"report\.html already exists"):
        example_result().save(".")
    assert Path("report.html").read_text() == "theirs"
