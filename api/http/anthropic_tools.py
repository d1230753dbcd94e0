"""The tools of a request to Anthropic's Messages API, as functions that the model can call.

A custom tool brings its schema. Anthropic's own client-run tools come with a type and a name only, because Claude is
trained on their schemas, so the schemas are written out here. All other tools are skipped: they run on Anthropic's
servers, or need a model that sees screenshots.
"""

import json

from strata.text.messages import Json, field, function_tool, objects

_TEXT = {"type": "string"}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_COMMANDS_HELP = (
    "`view` shows a file with line numbers, or lists a directory. `create` writes `file_text` to a file. `str_replace` "
    "replaces `old_str`, which must occur exactly once, with `new_str`. `insert` adds `{inserted}` after the line "
    "`insert_line`, where 0 is the start of the file."
)
_FILE_PARAMETERS = {
    "path": _TEXT,
    "view_range": {"type": "array", "items": {"type": "integer"}, "description": "The first and last line to view."},
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": {"type": "integer"},
}
# A tool's version is a date, so versions compare as texts. These are the text editor's changes.
_FIRST_EDITOR_WITHOUT_UNDO = "20250429"
_FIRST_EDITOR_WITH_INSERT_TEXT = "20250728"


class MessagesTools:
    """The tools in force as a request's messages are read in order. Messages can add, reveal and remove tools."""

    def __init__(self, declared: object) -> None:
        self._functions: dict[str, Json] = {}
        self._removed: set[str] = set()
        self._deferred: set[str] = set()
        self.shown_in_messages: set[str] = set()
        self.skipped: list[str] = []
        for tool in objects(declared, "tools"):
            name = self._declare(tool)
            if name is not None and tool.get("defer_loading"):
                self._deferred.add(name)

    @property
    def functions(self) -> list[Json]:
        """The tools that the model may call in its reply."""
        return [function for name, function in self._functions.items() if name not in self._removed]

    def reveal(self, name: str) -> str:
        """Returns the definition of a tool, to be shown where a message refers to the tool.

        A deferred tool then stands only there. Among the other tools, it would change the start of the prompt.
        """
        if name not in self._functions:
            return json.dumps(name, ensure_ascii=False)
        if name in self._deferred:
            self.shown_in_messages.add(name)
        function = self._functions[name]
        return json.dumps({key: value for key, value in function.items() if key != "strict"}, ensure_ascii=False)

    def apply(self, change: Json) -> str:
        """Applies a `tool_addition` or `tool_removal` block, and returns the text that tells the model of it."""
        tool = field(change, "tool", dict)
        if tool.get("type") == "tool_definition":
            known = set(self._functions)
            name = self._declare(field(tool, "definition", dict))
            if name is not None and name not in known:
                self._deferred.add(name)
        elif tool.get("type") == "tool_reference":
            name = field(tool, "name", str)
        else:
            name = None
            self.skipped.append(field(tool, "type", str))
        if name is None:
            return ""
        if change.get("type") == "tool_removal":
            self._removed.add(name)
            return f"The tool {name} cannot be called any more."
        self._removed.discard(name)
        return f"This tool can be called from here on: {self.reveal(name)}"

    def _declare(self, tool: Json) -> str | None:
        """Returns the tool's name, or None if the tool is skipped."""
        function = _function_for(tool)
        if function is None:
            self.skipped.append(tool["type"])
            return None
        name = field(tool, "name", str)
        self._functions[name] = function | {"strict": field(tool, "strict", bool, False)}
        return name


def _function_for(tool: Json) -> Json | None:
    kind = field(tool, "type", str, "custom")
    family, _, version = kind.rpartition("_")
    parameters: object
    if kind == "custom" or "input_schema" in tool:
        description = field(tool, "description", str, "")
        parameters = tool.get("input_schema")
    elif family == "bash":
        description = "Runs a command in a bash session that keeps its state, or restarts that session."
        parameters = {"type": "object", "properties": {"command": _TEXT, "restart": {"type": "boolean"}}}
    elif family == "text_editor":
        description, parameters = _text_editor(version)
    elif family == "memory":
        description, parameters = _memory()
    elif family == "wait":
        description = "Waits until a tool call that is still running has a result."
        parameters = {"type": "object", "properties": {"timeout_seconds": {"type": "integer"}}}
    else:
        return None
    if examples := tool.get("input_examples"):
        description += f"\n\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
    return function_tool(field(tool, "name", str), description, parameters)


def _text_editor(version: str) -> tuple[str, Json]:
    """Returns the description and the parameters of one version of the text editor tool."""
    inserted = "insert_text" if version >= _FIRST_EDITOR_WITH_INSERT_TEXT else "new_str"
    description = "Views and edits text files. " + _FILE_COMMANDS_HELP.format(inserted=inserted)
    commands = list(_FILE_COMMANDS)
    if version < _FIRST_EDITOR_WITHOUT_UNDO:
        commands.append("undo_edit")
        description += " `undo_edit` reverts the last edit of a file."
    properties = {"command": {"type": "string", "enum": commands}, **_FILE_PARAMETERS, inserted: _TEXT}
    return description, {"type": "object", "properties": properties, "required": ["command", "path"]}


def _memory() -> tuple[str, Json]:
    """Returns the description and the parameters of the memory tool."""
    description = (
        "Keeps your notes between conversations, as files under /memories. View that directory before you start. "
        + _FILE_COMMANDS_HELP.format(inserted="insert_text")
        + " `delete` removes `path`. `rename` moves `old_path` to `new_path`."
    )
    properties = {
        "command": {"type": "string", "enum": [*_FILE_COMMANDS, "delete", "rename"]},
        **_FILE_PARAMETERS,
        "insert_text": _TEXT,
        "old_path": _TEXT,
        "new_path": _TEXT,
    }
    return description, {"type": "object", "properties": properties, "required": ["command"]}
