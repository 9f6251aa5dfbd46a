"""From docling's tags to Markdown, with none of the page's text lost."""

import re

import pytest

from frontends._commands.convert.doctags import to_markdown

BOX = "<loc_1><loc_2><loc_30><loc_40>"


@pytest.mark.parametrize(
    ("tags", "markdown"),
    [
        ("<title>@Notice</title><text>@Ça va.</text>", "# Notice\n\nÇa va."),
        ("<page_header>@Ltd</page_header><page_footer>@Fax 12</page_footer>", "Ltd\n\nFax 12"),
        ("<unordered_list><list_item>@a</list_item></unordered_list>", "- a"),
        ("<text>@Mail <jo> if x<y</text>", "Mail &lt;jo&gt; if x&lt;y"),
        ("<code>@<_Java_>List<String> a;</code>", "```\nList<String> a;\n```"),
        (
            "<otsl>@<ched>p<ched>n<nl><fcel><5<fcel>7<nl></otsl>",
            "| p | n |\n|-|-|\n| &lt;5 | 7 |",
        ),
        ("<paragraph>@One</paragraph><references>@Two</references>", "One\n\nTwo"),
        (
            "<key_value_region>@<key_0>@Name<link_1></key_0><value_1>@Jo</value_1></key_value_region>",
            "Name\n\nJo",
        ),
        ("<picture>@<caption>@A boat</caption></picture>", "A boat\n\n<!-- image -->"),
        ("<text>@One</text>two<text>@three</caption><text>@fo", "One\n\ntwo\n\nthree\n\nfo"),
        ("<title>@T</title><otsl>@<ched>p<nl><fcel>cut", "# T\n\n| p |\n|-|\n| cut |"),
        ("<document_index>@<ched>p<nl><fcel>Intro<nl></document_index>", "| p |\n|-|\n| Intro |"),
        ("<picture>@<dot_line><text>@Stop</text></picture>", "<!-- image -->\n\nStop"),
        ("<picture>@<caption>@A\nboat</caption></picture>", "A boat\n\n<!-- image -->"),
        ("<text>@One</text><list_item>@a</list_item>", "One\n\n- a"),
        (
            "<ordered_list><list_item>@a<ordered_list><list_item>@b</list_item></ordered_list>"
            "</list_item><list_item>@c</list_item></ordered_list>",
            "1. a\n2. b\n3. c",
        ),
        ("Only words", "Only words"),
        ("", ""),
    ],
)
def test_elements(tags, markdown):
    padded = to_markdown(f"<doctag>{tags.replace('@', BOX)}")
    assert re.sub(r"([ -])\1+(?=[|\w])", r"\1", padded) == markdown
