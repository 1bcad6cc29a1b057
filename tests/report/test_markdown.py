import io
import re
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from audiobench.report.escaping import code_block, printable, table
from audiobench.report.terminal import show
from tests.support.results import CORPUS, example_result

pytestmark = pytest.mark.plots

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = "a|b `c` <img src=x> *d* _e_ [f](g) &amp; ~~h~~ \\"


def test_the_report_leads_with_the_verdict_and_its_plots_exist(tmp_path):
    replace(example_result(), command="python -m audiobench seed=1").save(tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert re.match(r"# Data loading is the bottleneck: training waits 38% of the time \(38-4\d%\)\.", report)
    assert "A perfect loader would train 1.6x faster. Any step under 97 ms would wait for this loader." in report
    assert "| decode | 122 | 63% |" in report
    assert "```sh\npython -m audiobench seed=1\n```" in report
    plots = re.findall(r"!\[.*\]\((.*)\)", report)
    assert len(plots) == 2
    assert all((tmp_path / plot).read_bytes().startswith(b"\x89PNG") for plot in plots)


def test_the_users_text_stays_text(tmp_path):
    result = example_result(corpus=replace(CORPUS, path=HOSTILE), model="[red]\x1b[2J")
    replace(result, command="x\n```\n<script>").save(tmp_path)
    html = MARKDOWN.render((tmp_path / "report.md").read_text())
    assert "<script>" not in html
    assert "<img src=x>" not in html
    screen = io.StringIO()
    show(result.document(), Console(file=screen, width=200))
    assert "[red]\\x1b[2J" in screen.getvalue()


@given(st.text(st.sampled_from("ab_*`|<>&[]()\\~#$!; é"), min_size=1).filter(lambda text: text == text.strip()))
@example(HOSTILE)
def test_any_table_cell_renders_as_itself(text):
    cell = [token for token in MARKDOWN.parse(table(["h"], [[text]])) if token.type == "inline"][1]
    assert [(child.type, child.content) for child in cell.children] == [("text", text)]


@given(st.text(st.sampled_from("a`~\n\x1b")))
def test_nothing_breaks_out_of_a_code_block(text):
    assert [token.content for token in MARKDOWN.parse(code_block(text))] == [printable(text) + "\n"]
