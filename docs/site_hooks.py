"""Hooks for MkDocs: makes pages of the README, the changelog and the tutorial's notebook.

The manual's links are written for a checkout. Here they are pointed at the site's own files.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
#: The pages that are made here, by the path of their source in the checkout.
MADE_FROM = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "docs/tutorial.ipynb": "tutorial.md",
}
#: Files outside docs/ that pages link to.
COPIED = ["examples/*", "ember/**/*.schema.json"]
LINK_TARGET = re.compile(r"(?<=\]\()(?!https?:|data:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, page in MADE_FROM.items():
        text = (ROOT / source).read_text("utf-8")
        content = notebook_as_markdown(text) if source.endswith(".ipynb") else text
        files.append(File.generated(config, page, content=content))
    for path in (path for pattern in COPIED for path in ROOT.glob(pattern) if path.is_file()):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    name = page.file.src_uri
    source = next((path for path, made in MADE_FROM.items() if made == name), f"docs/{name}")

    def on_the_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        if target != source:  # A notebook's link to itself is for downloading it.
            target = MADE_FROM.get(target, target)
        return posixpath.relpath(target.removeprefix("docs/"), posixpath.dirname(name) or ".")

    return LINK_TARGET.sub(on_the_site, markdown)


def notebook_as_markdown(text: str) -> str:
    """The cells with their stored outputs. Nothing is executed."""
    parts = []
    for cell in json.loads(text)["cells"]:
        source = "".join(cell["source"])
        parts.append(f"```python\n{source}\n```" if cell["cell_type"] == "code" else source)
        parts += map(output_as_markdown, cell.get("outputs", []))
    return "\n\n".join(parts)


def output_as_markdown(output: dict) -> str:
    shown = output.get("data") or {"text/plain": output["text"]}
    data = {kind: "".join(content).strip() for kind, content in shown.items()}
    if "image/png" in data:
        return f"![The figure that this code draws](data:image/png;base64,{data['image/png']})"
    if "text/html" in data:
        return f'<div class="output">{data["text/html"]}</div>'
    return f"```{{.text .output}}\n{data['text/plain']}\n```"
