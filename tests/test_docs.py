"""The manual's examples run, and its links resolve, and the messages that it quotes exist."""

import ast
import json
import re
from pathlib import Path

import pytest

import streamrank
from streamrank.events import REASONS
from streamrank.pipeline.roles import TRANSITIONS, Role
from tests.support import make_wins, solve_events

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_python_examples_run(page):
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(example, scope)
    assert scope["snapshot"].convergence.converged


def test_the_events_page_has_valid_shapes_and_every_reason():
    page = (ROOT / "docs/events.md").read_text()
    events = list(map(json.loads, re.findall(r"^\| `(\{.*\})` \|", page, re.M)))
    assert streamrank.fit(events, no_choice=True).events == len(events) == 10
    assert [reason for reason in REASONS if f"| `{reason}` |" not in page] == []


def test_the_ladder_spans_what_the_model_page_says():
    events = [
        e
        for i in range(39)
        for e in make_wins(i, i + 1, weight=3e4) + make_wins(i + 1, i, weight=1e4)
    ]
    paper, mle = (solve_events(events, estimator=name).scores for name in ("asr", "asr-mle"))
    claim = f"spans {paper[0] - paper[-1]:.1f} under `asr` and {mle[0] - mle[-1]:.2f} under"
    assert claim in " ".join((ROOT / "docs/model.md").read_text().split())


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


def iterate_strings(node):
    """Yield the string literals under `node`, except docstrings, with … for an f-string's field."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from iterate_strings(child)


@pytest.fixture(scope="module")
def source_strings():
    modules = (ast.parse(path.read_text()) for path in (ROOT / "streamrank").rglob("*.py"))
    return "\n".join(text for module in modules for text in iterate_strings(module))


@pytest.mark.parametrize("page", ["guarantees.md", "security.md"])
def test_quoted_error_messages_occur_in_the_source(page, source_strings):
    text = (ROOT / "docs" / page).read_text()
    (table,) = re.findall(r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", text, re.M)
    for row in table.splitlines():
        fragments = re.findall(r"`(.*?)`", row.split("|")[1])
        assert fragments, row
        assert [fragment for fragment in fragments if fragment not in source_strings] == []


def test_the_architecture_page_has_every_role_transition():
    text = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `([A-Z]+)` \|.*\|(.*)\|$", text, re.M)
    documented = {
        Role[name]: {Role[target] for target in re.findall(r"`(\w+)`", targets)}
        for name, targets in rows
    }
    assert documented == TRANSITIONS
