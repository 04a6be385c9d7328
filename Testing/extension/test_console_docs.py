"""The examples of docs/console.md run as they are written."""

import re
from pathlib import Path

from slicer_scene import open_scene

ROOT = Path(__file__).parents[2]


def test_console_examples(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "GraphMARModule")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/console.md").read_text("utf-8"), re.S)
    assert len(examples) > 4
    names = {}
    with open_scene(tmp_path):
        for example in examples:
            exec(example, names)
