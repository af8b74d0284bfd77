"""One HTML file that holds its style, its script and all its numbers."""

import gzip
import json
from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, contents: dict[str, Any]) -> str:
    """`contents` travel as packed JSON, so no text of the user's can pass for markup."""
    text = json.dumps(contents, default=_fields, separators=(",", ":"), ensure_ascii=False)
    packed = b64encode(gzip.compress(text.encode(errors="replace"), 6, mtime=0)).decode()
    loader = PackageLoader(__package__, "assets")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(f"{template}.html").render(packed=packed)


def _fields(part: Any) -> dict[str, Any]:
    """A scene's unrounded values stay behind: the script has no arithmetic to do."""
    return {name: value for name, value in vars(part).items() if name != "values"}
