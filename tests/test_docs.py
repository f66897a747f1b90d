"""The examples of the manual run, and the manual names everything that is public."""

import re

import pytest
from support import ROOT, import_nnx

import jax_mxquant as mx
from jax_mxquant import checkpoint

PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
EXAMPLES = {
    name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()
}


@pytest.mark.parametrize("page", sorted(name for name in EXAMPLES if EXAMPLES[name]))
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for example in EXAMPLES[page]:
        if "import nnx" not in example:
            exec(compile(example, page, "exec"), namespace)
    for example in EXAMPLES[page]:  # These go last, since they may have to be skipped.
        if "import nnx" in example:
            import_nnx()
            exec(compile(example, page, "exec"), namespace)


def test_every_public_name_is_described():
    manual = "".join(PAGES.values())
    attributes = [name for name in vars(mx.MXArray) if not name.startswith(("_", "tree_"))]
    for name in [*mx.__all__, *checkpoint.__all__, *attributes, *mx.ErrorReport._fields]:
        assert re.search(rf"`(\w+\.)?{name}\b", manual), name
