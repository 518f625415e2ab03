import re
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_python_example_gives_what_it_says():
    (code,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(code, names)
    np.testing.assert_allclose(names["advantages"], [3, -1, -1, -1], rtol=1e-4)
    np.testing.assert_allclose(names["loss"], 0, atol=1e-6)


def test_every_page_is_linked_and_every_link_leads_somewhere():
    pages = sorted((ROOT / "docs").glob("*.md"))
    assert [page.name for page in pages if f"(docs/{page.name})" not in README] == []
    for page in [ROOT / "README.md", *pages]:
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
