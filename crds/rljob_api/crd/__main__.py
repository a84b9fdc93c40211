"""Writes the generated files. Run it in the repository's root."""

import sys
from pathlib import Path

from rljob_api.crd import generated_files

if not Path("charts/rljob").is_dir():
    sys.exit("There is no charts/rljob here. Run this in the repository's root.")
for name, content in generated_files().items():
    Path(name).write_text(content, encoding="utf-8")
