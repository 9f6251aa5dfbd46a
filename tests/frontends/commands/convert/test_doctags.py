"""From docling's tags to Markdown, with none of the page's text lost."""

import pytest

from frontends._commands.convert.checks.lists import with_lists
from frontends._commands.convert.model.doctags import parse_doctags
from frontends._commands.convert.output.markdown import page_markdown
from frontends._commands.convert.page import ConvertedPage

BOX = "<loc_1><loc_2><loc_30><loc_40>"


@pytest.mark.parametrize(
    ("tags", "markdown"),
    [
        ("<title>@Notice</title><text>@Ça va.</text>", "# Notice\n\nÇa va."),
        ("<page_header>@Ltd</page_header><page_footer>@Fax 12</page_footer>", "Ltd\n\nFax 12"),
        ("<unordered_list><list_item>@a</list_item></unordered_list>", "- a"),
        ("<text>@Mail <jo> if x<y</text>", "Mail &lt;jo> if x&lt;y"),
        ("<code>@<_Java_>List<String> a;</code>", "```java\nList<String> a;\n```"),
        (
            "<otsl>@<ched>p<ched>n<nl><fcel><5<fcel>7<nl></otsl>",
            "| p | n |\n| --- | --- |\n| <5 | 7 |",
        ),
        ("<paragraph>@One</paragraph><references>@Two</references>", "One\n\nTwo"),
        (
            "<key_value_region>@<key_0>@Name<link_1></key_0><value_1>@Jo</value_1></key_value_region>",
            "Name\n\nJo",
        ),
        ("<picture>@<caption>@A boat</caption></picture>", "<!-- image -->\n\nA boat"),
        ("<text>@One</text>two<text>@three</caption><text>@fo", "One\n\ntwo\n\nthree\n\nfo"),
        ("<title>@T</title><otsl>@<ched>p<nl><fcel>cut", "# T\n\n| p |\n| --- |\n| cut |"),
        (
            "<document_index>@<ched>p<nl><fcel>Intro<nl></document_index>",
            "| p |\n| --- |\n| Intro |",
        ),
        ("<picture>@<dot_line><text>@Stop</text></picture>", "<!-- image -->\n\nStop"),
        ("<picture>@<caption>@A\nboat</caption></picture>", "<!-- image -->\n\nA boat"),
        ("<text>@One</text><list_item>@a</list_item>", "One\n\n- a"),
        (
            "<ordered_list><list_item>1. a<ordered_list><list_item>b</list_item></ordered_list>"
            "</list_item><list_item>2. c</list_item></ordered_list>",
            "1. a\n   - b\n2. c",
        ),
        ("<picture>@<other></picture>", "<!-- image -->"),
        ("<text>@H$_{2}$O costs $5 or $6</text>", "H<sub>2</sub>O costs $5 or $6"),
        (
            "<inline><text>@Let</text><formula>@x ^ 2</formula><text>@be</text></inline>",
            "Let $x ^ 2$ be",
        ),
        ("Only words", "Only words"),
    ],
)
def test_elements(tags, markdown):
    blocks = with_lists(parse_doctags(f"<doctag>{tags.replace('@', BOX)}", (500, 500)))
    assert page_markdown(ConvertedPage(1, tuple(blocks)), False, {}) == markdown
