"""The parts of a message, in any vendor's form: texts, thoughts, calls and results."""

import re
from dataclasses import dataclass
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.values import (
    Record,
    as_list,
    dumps,
    embedded_or_literal,
    expect,
    first_of,
    objects,
    type_of,
    without,
)

# A built-in tool of the Responses API has no name but its type. This field holds its arguments.
_CLIENT_TOOLS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "local_shell_call": "action",
    "shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
_SERVER_TOOLS = {
    "web_search_call": "action",
    "file_search_call": "queries",
    "code_interpreter_call": "code",
    "mcp_call": "arguments",
}
CALL_ITEMS = _CLIENT_TOOLS | _SERVER_TOOLS
RESULT_ITEMS = (*(f"{kind}_output" for kind in _CLIENT_TOOLS), "tool_search_output")
# Each dialect's blocks, by what they hold. "TYPE.KEY" is a block of that type that has that key.
# ".KEY" has no type, and keeps its fields under that key.
_BLOCKS = {
    "anthropic": {
        "call": "tool_use server_tool_use mcp_tool_use",
        "result": "tool_result",
        "thought": "thinking.thinking redacted_thinking",
    },
    "bedrock": {
        "call": ".toolUse",
        "result": ".toolResult",
        "thought": ".reasoningContent",
        "text": ".guardContent",
        "cited": ".citationsContent",
        "unseen": ".cachePoint",
    },
    "gemini": {"call": ".functionCall", "result": ".functionResponse .codeExecutionResult"},
    "langchain": {
        "call": "tool_call.args server_tool_call.args",
        "result": "server_tool_result",
        "thought": "reasoning",
    },
    "llamafactory": {
        "stated calls": "tool_call.value tool_calls.value",
        "thought": "reasoning.value",
        "text": "text.value",
    },
    "otel-messages": {
        "call": "tool_call server_tool_call",
        "result": "tool_call_response server_tool_call_response",
        "thought": "thinking.content",
    },
    "responses": {
        "item": " ".join(CALL_ITEMS),
        "result": " ".join(RESULT_ITEMS),
        "thought": "reasoning.summary",
    },
    "vercel": {
        "call": "tool-call",
        "result": "tool-result tool-error",
        "thought": "reasoning.text redacted-reasoning",
    },
}
_KNOWN = {
    name: (dialect, holds)
    for dialect, blocks in _BLOCKS.items()
    for holds, names in blocks.items()
    for name in names.split()
}
_ID = ("tool_use_id", "toolUseId", "toolCallId", "tool_call_id", "call_id", "id")
_ARGUMENTS = ("input", "args", "arguments", "rawInput", "tool_call", "server_tool_call")
_RESULT = ("content", "output", "response", "result", "tools", "errorText", "error")
_THOUGHT = ("thinking", "text", "value", "content.text", "content", "summary", "reasoning")
_WRAPPED = ("text", "json", "error-text", "error-json", "content", "execution-denied")
_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_MEDIA = re.compile(
    r"(?:input_|output_|computer_)?(image|screenshot|audio|video|file|document|media|blob|uri|"
    r"inline|encrypted)(?:[_-]?(?:url|data|file|content))?",
    re.I,
)
_MEDIA_NAMES = {"image": "image", "screenshot": "image", "audio": "audio", "video": "video"}
_MEDIA_NAMES |= {"encrypted": "encrypted text"}
_CONTENT_TYPES = {*_TEXTS, "image", "document", "audio", "media"}
UNSEEN_PARTS = ("source", "data-", "tool-approval-")  # The Vercel AI SDK sends these to no model.
PLACEHOLDER = re.compile(r"\[(?:image|audio|video|file|encrypted text) not shown\]")
SERVER_CALLS = "calls that the provider ran itself became ordinary calls with results"


@dataclass(frozen=True)
class Part:
    """A ``text``, ``thought``, ``call`` or ``result``. No line end goes around a ``glued`` text."""

    kind: str
    value: Any
    glued: bool = False


def call_record(name: Any, arguments: Any, identity: Any = None) -> Record:
    return {"name": name, "arguments": arguments, "id": identity}


def result_record(content: Any, identity: Any, *, name: Any = None, failed: Any = False) -> Record:
    result = {"role": "tool", "tool_call_id": identity, "content": result_text(content)}
    result |= {} if name is None else {"name": name}
    return result | {"is_error": True} if failed else result


def thought_parts(text: Any, found: Findings) -> list[Part]:
    """A thought that has no text was encrypted by its provider."""
    thought = text_of(text, "a thought")
    found.notes["encrypted thoughts were left out"] += not thought
    return [Part("thought", thought)] if thought else []


def _placeholder(part: Any) -> str | None:
    """What stands in the text for a picture, or for other content that is not text."""
    if not isinstance(part, dict):
        return None
    keys = [key for key, value in part.items() if value and not isinstance(value, str)]
    for name in [type_of(part)] if "type" in part else keys:
        if media := _MEDIA.fullmatch(name):
            mime = first_of(part, "mediaType", "mimeType", "mime_type", f"{name}.mimeType")
            kind = re.search("|".join(_MEDIA_NAMES), f"{media[1]} {mime}")
            return f"[{_MEDIA_NAMES[kind[0]] if kind else 'file'} not shown]"
    return None


def part_text(part: Any, what: str = "'content'") -> str:
    if isinstance(expect(part, f"a part of {what}", str, dict), str):
        return part
    text = first_of(part, "text", "refusal", "value", "content")
    if part.get("type", "text") in _TEXTS and text is not None:
        return expect(text, "a part's 'text'", str)
    if (placeholder := _placeholder(part)) is None:
        kind = f"of type {part['type']!r} " if "type" in part else ""
        raise ActPRMError(f"a part {kind}with the keys {sorted(part)} is not supported")
    return placeholder


def text_of(content: Any, what: str = "'content'") -> str | None:
    """A string, or a list of text parts, which are joined as lines."""
    if not isinstance(expect(content, what, str, list, type(None)), list):
        return content
    return "\n".join(part_text(part, what) for part in content) if content else None


def result_text(content: Any) -> str | None:
    """A tool may have returned any JSON value, such as a list of things whose type is "file"."""
    kinds = {type_of(each) for each in as_list(content)}
    if kinds & {"image_url", "input_image", "input_file", "computer_screenshot"}:
        return text_of(as_list(content))
    is_parts = isinstance(content, list) and kinds & _CONTENT_TYPES
    return text_of(content) if is_parts or isinstance(content, str | None) else dumps(content)


def call_of(value: Any) -> Record | None:
    """The call that a JSON object states, if it has a name, arguments and nothing else."""
    if isinstance(value, dict) and "name" in value:
        for arguments in ("arguments", "parameters"):
            if value.keys() <= {"name", arguments, "id", "type"}:
                return call_record(value["name"], value.get(arguments), value.get("id"))
    return None


def stated_calls(value: Any) -> list[Record]:
    """The calls in a turn or a part that holds nothing else."""
    calls = list(map(call_of, as_list(embedded_or_literal(value))))
    if not calls or None in calls:
        raise ActPRMError("a function_call turn should be JSON with 'name' and 'arguments'")
    return list(filter(None, calls))


def qualified(name: Any, namespace: Any) -> Any:
    """A tool's name with its namespace, since two namespaces may each have a tool of one name."""
    if not (isinstance(name, str) and expect(namespace, "'namespace'", str, type(None))):
        return name
    return namespace + ("" if namespace.endswith(("_", ".")) else ".") + name


def _call(block: Record) -> Part:
    namespace = first_of(block, "namespace", "server_name", "server_label")
    name = qualified(first_of(block, "name", "toolName"), namespace)
    return Part("call", call_record(name, first_of(block, *_ARGUMENTS), first_of(block, *_ID)))


def _result(block: Record, dialect: str) -> Part:
    output = first_of(block, *_RESULT, type_of(block))
    failed = block.get("is_error") or block.get("isError") or block.get("errorText")
    is_wrapped = type_of(output) in _WRAPPED and output.keys() & {"value", "reason"}
    if dialect == "bedrock":
        pieces = objects(block, "content")
        output = "\n".join(part_text(p) if "json" not in p else dumps(p["json"]) for p in pieces)
        failed = block.get("status") == "error"
    elif dialect == "vercel" and is_wrapped:
        output, failed = first_of(output, "value", "reason"), output["type"].startswith("error")
    elif dialect == "anthropic" and isinstance(output, list):  # A search's pages come twice.
        output = [without(e, "encrypted_content") if isinstance(e, dict) else e for e in output]
    failed = failed or type_of(block) == "tool-error"
    name = block.get("name") if dialect == "gemini" else None
    return Part("result", result_record(output, first_of(block, *_ID), name=name, failed=failed))


def _item(item: Record, found: Findings) -> list[Part]:
    """A call in the Responses API. One that the provider ran holds its result too."""
    kind, key = item["type"], CALL_ITEMS[item["type"]]
    arguments = {key: item.get(key)} if key in ("input", "queries", "code") else item.get(key)
    built_in = {} if kind in ("function_call", "custom_tool_call") else {"name": kind[:-5]}
    call = _call(built_in | item | {"input": arguments})
    if kind in _CLIENT_TOOLS:
        return [call]
    output = first_of(item, "output", "outputs", "results", "error")
    found.rewrites[SERVER_CALLS] += 1
    found.notes["calls that the provider ran have no logged result"] += output is None
    return [call, Part("result", result_record("" if output is None else output, call.value["id"]))]


def is_result(part: Any) -> bool:
    """Whether it is a result's block, and not an item of a list that a tool returned."""
    if isinstance(part, dict) and part.keys() & {"toolResult", *_ID[:-1]}:
        return "toolResult" in part or _KNOWN.get(type_of(part), ("", ""))[1] == "result"
    return isinstance(part, Part) or type_of(part) in RESULT_ITEMS


def read_part(logged: Any, found: Findings) -> list[Part]:
    if not isinstance(logged, dict):
        return [logged if isinstance(logged, Part) else Part("text", part_text(logged))]
    block, kind = {k: v for k, v in logged.items() if v is not None}, type_of(logged)
    if kind.endswith("_tool_result") and "tool_use_id" in block:
        kind = "tool_result"
    name = next((n for n in (*(f"{kind}.{key}" for key in block), kind) if n in _KNOWN), None)
    if name is None:
        if cited := kind == "text" and bool(block.get("citations")):  # It is part of a sentence.
            found.recognise("anthropic")
        return [] if kind.startswith(UNSEEN_PARTS) else [Part("text", part_text(block), cited)]
    dialect, holds = _KNOWN[name]
    found.recognise(dialect)
    block = block if kind else expect(block[name[1:]], repr(name[1:]), dict)
    match holds:
        case "call":
            found.rewrites[SERVER_CALLS] += kind.startswith(("server", "mcp"))
            return [_call(block)]
        case "stated calls":
            return [Part("call", call) for call in stated_calls(block["value"])]
        case "item":
            return _item(block, found)
        case "result":
            return [_result(block, dialect)]
        case "thought" if block.get("thinking") == "":
            return [Part("thought", "")]
        case "thought":
            texts = (first_of(block, path) for path in (*_THOUGHT, "reasoningText.text"))
            return thought_parts(next(filter(None, texts), None), found)
        case "cited":
            return [Part("text", part_text(each), True) for each in objects(block, "content")]
        case "text":
            return [Part("text", part_text(block.get("text", block)))]
    return []
