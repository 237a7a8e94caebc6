"""The examples and links of README.md and docs/. CONTRIBUTING.md says how to mark a block."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.services import served

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ADDRESS = "127.0.0.1:8642"
BLOCK = re.compile(r"^(?:<!-- (not run|file): ([^\n]+) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """The line, the file to save to, the language and the text of each block that is saved or run."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        mark, name, language, body = block.groups()
        if mark == "file" or (mark is None and language in ("sh", "console", "python")):
            yield text.count("\n", 0, block.start(4)), name, language, body


def run_shell(script, where):
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600)
    printed = f"{where}\n{script}\n{done.stdout}\n{done.stderr}"
    assert done.returncode == 0, printed
    assert '"about:blank"' not in done.stdout, printed  # curl succeeds even when the service refuses


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    (folder := tmp_path / "page").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HIPFIND_DEVICE", "cpu")
    monkeypatch.setenv("HIPFIND_BASELINE", "0")  # or else each command would start PyTorch
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    namespace, address = {}, ADDRESS
    with ExitStack() as stack:
        for line, name, language, text in examples(page):
            if ADDRESS in text and address == ADDRESS:
                address = stack.enter_context(served(tmp_path / "service.db")).base_url.netloc.decode()
            text = text.replace(ADDRESS, address)
            if name:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
            elif language == "python":
                exec(compile("\n" * line + text, page, "exec"), namespace)
            else:
                typed = [text] if language == "sh" else re.findall(r"^\$ ((?:.*\\\n)*.*)", text, re.MULTILINE)
                assert typed, f"{page.name}:{line} has no line that starts with $"
                run_shell("\n".join(typed), f"{page.name}:{line}")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []
