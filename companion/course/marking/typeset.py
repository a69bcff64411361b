"""Markdown as HTML that can do nothing: no raw HTML or links, pictures only as data, and formulas as MathML."""

import html
import re
from functools import cache
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markupsafe import Markup, escape
from mdit_py_plugins.amsmath import amsmath_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin

from companion.course.source import pictures

_TAG = re.compile(r"m(ath|row|i|n|o|text|space|frac|sqrt|root|su[bp]|subsup|under|over|underover|table|t[rd]|style)")
_ATTRIBUTES = {"display", "displaystyle", "mathvariant", "stretchy", "fence", "form", "linethickness", "columnalign"}
# With macros, a short formula could expand without end.
_MACRO = re.compile(r"\\(def|(re)?newcommand|newenvironment|DeclareMathOperator)")
_LONGEST_FORMULA = 4000
# The converter knows few environments. Numbers are left off, since nothing can refer to them.
_ALIGNED = re.compile(r"(\\begin|\\end)\{(align(ed)?|eqnarray|split|flalign)\*?\}")
_STACKED = re.compile(r"(\\begin|\\end)\{(gather(ed)?|multline)\*?\}")
_UNNEEDED = re.compile(r"\\(begin|end)\{equation\*?\}|\\(nonumber|notag)\b|\\label\{[^{}]*\}")
_ENVIRONMENT = re.compile(r"\\begin\{([a-z]+\*?)\}.*?\\end\{\1\}", re.DOTALL)
_PICTURE = re.compile(rf"!\[([^\]]{{0,2000}})\]\(({pictures.ENCODED.pattern})\)")


def typeset(text: str) -> Markup:
    return Markup(_markdown().render(text))


@cache
def _markdown() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    parser.disable(["link", "image", "autolink", "reference", "lheading"])
    parser.use(amsmath_plugin).use(dollarmath_plugin, allow_labels=False, double_inline=True)
    parser.inline.ruler.before("escape", "environment", _environment)
    parser.inline.ruler.before("escape", "picture", _picture)

    def formula(renderer: Any, tokens: Any, index: int, *_: Any) -> str:
        # Plain text, because adding Markup to the rest of the page would escape that.
        return str(_formula(tokens[index].content, "inline" if tokens[index].type == "math_inline" else "block"))

    def heading(renderer: Any, tokens: Any, index: int, *_: Any) -> str:
        """An answer's headings lie below the page's own."""
        return "<h4>" if tokens[index].nesting > 0 else "</h4>\n"

    def picture(renderer: Any, tokens: Any, index: int, *_: Any) -> str:
        return str(Markup('<img src="{src}" alt="{alt}">').format(**tokens[index].attrs))

    parser.add_render_rule("picture", picture)
    for name in ("math_inline", "math_inline_double", "math_block", "amsmath"):
        parser.add_render_rule(name, formula)
    for name in ("heading_open", "heading_close"):
        parser.add_render_rule(name, heading)
    return parser


def _environment(state: Any, silent: bool) -> bool:
    """Jupyter also typesets an environment that starts in the middle of a line."""
    found = _ENVIRONMENT.match(state.src, state.pos, state.pos + _LONGEST_FORMULA)
    if found:
        state.pos = found.end()
        if not silent:
            state.push("amsmath", "math", 0).content = found[0]
    return found is not None


def _picture(state: Any, silent: bool) -> bool:
    found = _PICTURE.match(state.src, state.pos)
    if found:
        state.pos = found.end()
        if not silent:
            state.push("picture", "img", 0).attrs = {"src": found[2], "alt": found[1] or "A picture"}
    return found is not None


def _formula(tex: str, display: str) -> Markup:
    as_typed = Markup("<code>{}</code>").format(tex)
    if _MACRO.search(tex) or len(tex) > _LONGEST_FORMULA:
        return as_typed
    known = _STACKED.sub(r"\1{matrix}", _ALIGNED.sub(r"\1{align*}", _UNNEEDED.sub("", tex)))
    # Only with braces does the converter give the letter that Unicode has for it.
    known = re.sub(r"(\\math(?:bb|cal|bf)) +(\w)", r"\1{\2}", known)
    try:
        return _serialise(convert_to_element(known, display=display))
    except Exception:  # The converter's errors share no base class. The TeX itself is still legible.
        return as_typed


def _serialise(element: Element) -> Markup:
    """Only known tags and attributes get through, and all text is escaped."""
    tag = element.tag if _TAG.fullmatch(element.tag) else "mrow"
    kept = Markup("").join(Markup(' {}="{}"').format(*item) for item in element.items() if item[0] in _ATTRIBUTES)
    inside = escape(html.unescape(element.text or "")) + Markup("").join(map(_serialise, element))
    return Markup("<{0}{1}>{2}</{0}>").format(tag, kept, inside)
