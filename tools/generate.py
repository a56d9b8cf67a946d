"""Writes all that follows from the op records and the recorded figures: `make generate`."""

import json
import subprocess
import sys
from pathlib import Path

from app.api.routes import create_app
from tools import client_ops, figures, op_tables

ROOT = Path(__file__).parents[1]


def generated() -> dict[str, str]:
    """The text that each file should have, by its path."""
    modules = {
        "client/gradwire/_op_methods.py": client_ops.methods(),
        "client/gradwire/_op_table.py": client_ops.table(),
        "client/gradwire/ops.py": client_ops.namespace(),
    }
    return {path: _formatted(path, text) for path, text in modules.items()} | {
        "docs/ops.md": op_tables.put_into((ROOT / "docs/ops.md").read_text()),
        **{page: figures.put_into((ROOT / page).read_text()) for page in figures.PAGES},
        "openapi.json": json.dumps(create_app().openapi(), indent=1) + "\n",
    }


def _formatted(path: str, text: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", path]
    return subprocess.check_output(command, input=text, text=True, cwd=ROOT)


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).write_text(text)
