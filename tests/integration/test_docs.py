"""The documentation agrees with itself and with the code."""

import ast
import inspect
import re
from collections import Counter
from operator import attrgetter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import tomli
from markdown_it import MarkdownIt

import fewsight

ROOT = Path(__file__).parents[2]
DOCUMENT_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse_blocks(path):
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def list_inline_tokens(path):
    return [token for block in parse_blocks(path) for token in block.children or ()]


def list_anchors(path):
    """Return the ids that GitHub gives the headings."""
    blocks, counts, anchors = parse_blocks(path), Counter(), set()
    for index, block in enumerate(blocks):
        if block.type == "heading_open":
            text = "".join(token.content for token in blocks[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{counts[slug]}" if counts[slug] else slug)
            counts[slug] += 1
    return anchors


def find_broken_links(path):
    broken_links = []
    for token in list_inline_tokens(path):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            target = path.parent / unquote(url.path) if url.path else path
            if not target.exists() or (url.fragment and unquote(url.fragment) not in list_anchors(target)):
                broken_links.append(link)
    return broken_links


def normalize_parameters(parameters):
    return ast.unparse(ast.parse(f"def function{parameters}: pass").body[0].args)


def format_parameters(function):
    """Return the parameter list without annotations and `self`."""
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return normalize_parameters(inspect.Signature(plain))


def list_public_callables():
    for name in fewsight.__all__:
        value = getattr(fewsight, name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield name
            methods = inspect.getmembers(value, inspect.isfunction)
            yield from (f"{name}.{method_name}" for method_name, _ in methods if not method_name.startswith("_"))


@pytest.mark.parametrize("path", DOCUMENT_PATHS, ids=attrgetter("name"))
def test_document_relative_links_and_anchors_resolve(path):
    assert find_broken_links(path) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) ![3](missing.png) [4](https://example.com) `[5](code.md)`")
    assert find_broken_links(path) == ["page.md#d", "missing.png"]


def test_python_page_gives_true_signature_of_every_public_callable():
    spans = [token.content for token in list_inline_tokens(ROOT / "docs/python.md") if token.type == "code_inline"]
    matches = [match for span in spans if (match := re.fullmatch(r"([\w.]+)(\(.*\))", span))]
    documented = {match[1]: normalize_parameters(match[2]) for match in matches}
    assert documented == {name: format_parameters(attrgetter(name)(fewsight)) for name in list_public_callables()}


def test_architecture_page_lists_layers_of_import_contract():
    contracts = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    table = (ROOT / "docs/architecture.md").read_text("utf-8").partition("| Packages |")[2].partition("\n\n")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert [re.findall(r"\w+", cell) for cell in first_cells] == [layer.split(" | ") for layer in layers]
