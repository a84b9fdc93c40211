"""An MCP call's result as the model reads it. OpenEnv servers send them too."""

import json
from typing import Any


def text_of_mcp_result(result: dict[str, Any]) -> str:
    if not result["content"] and result.get("structured_content") is not None:
        return json.dumps(result["structured_content"], ensure_ascii=False)
    return "\n".join(map(_text, result["content"]))


def _text(block: dict[str, Any]) -> str:
    if block["type"] == "resource_link":
        return str(block["uri"])
    return str(block.get("resource", block).get("text", f"[{block['type']} left out]"))
