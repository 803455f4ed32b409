"""The docs' Python runs, and their links lead somewhere."""

import re
import shutil

import pytest
from helpers import DATA, ROOT

PAGES = [ROOT / "README.md", ROOT / "pwgan/default_model/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "format_1/export", "onnx")
    text = page.read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, {})
    assert [link for link in re.findall(r"\]\(([^)#:]+)[#)]", text) if not (page.parent / link).exists()] == []
