"""The tools of a request to OpenAI's Responses API, as functions that the model can call.

Each kind of tool that a client runs has its own type of call item. The model knows only functions, so a `CallKind`
converts between an item's fields and a function's arguments, in both directions. All other tools are skipped: they run
on OpenAI's servers, or need a model that sees pictures.
"""

import json
from collections.abc import Callable, Iterable

import attrs

from strata.api.http.request_fields import custom_tool_function, custom_tool_input
from strata.errors import RequestError
from strata.text.content import join_lines
from strata.text.messages import Json, field, function_tool, objects, quoted
from strata.text.turns import CUSTOM_INPUT


@attrs.frozen(kw_only=True)
class CallKind:
    """How the calls to one kind of tool are written as items."""

    item_type: str
    id_prefix: str
    # The name that the model calls, for the kinds whose tools and items carry no name.
    function_name: str | None = None
    # Takes an item from the history, and returns the arguments as the model wrote them.
    to_arguments: Callable[[Json], object]
    # Takes the model's arguments, and returns the item's fields. With no arguments, it gives those of a new item.
    to_fields: Callable[[Json], Json]


def _given_fields(item: Json, name: str, tool_type: str) -> Json:
    """Returns an item's action or operation without the empty fields that clients fill in.

    Clients also reorder the fields. In the schema's order they are most likely as the model wrote them, which keeps the
    prefix cache valid.
    """
    in_order = dict.fromkeys(_BUILT_IN_PARAMETERS[tool_type]["properties"]) | field(item, name, dict, {})
    return {key: value for key, value in in_order.items() if value not in (None, {})}


def _function_arguments(item: Json) -> object:
    return item.get("arguments")


def _function_fields(_: Json) -> Json:
    """The arguments of a function call are streamed into the item as text."""
    return {"arguments": ""}


def _custom_arguments(item: Json) -> Json:
    return {CUSTOM_INPUT: item.get("input")}


def _custom_fields(arguments: Json) -> Json:
    return {"input": custom_tool_input(arguments)}


def _shell_arguments(item: Json) -> Json:
    return _given_fields(item, "action", "shell")


def _shell_fields(arguments: Json) -> Json:
    return {"action": {"commands": [], **arguments}}


def _local_shell_arguments(item: Json) -> Json:
    action = _given_fields(item, "action", "local_shell")
    return {key: value for key, value in action.items() if key != "type"}


def _local_shell_fields(arguments: Json) -> Json:
    return {"action": {"type": "exec", "command": [], **arguments, "env": arguments.get("env", {})}}


def _patch_arguments(item: Json) -> Json:
    return _given_fields(item, "operation", "apply_patch")


def _patch_fields(arguments: Json) -> Json:
    operation = {"type": "update_file", "path": "", **arguments}
    if operation["type"] != "delete_file":
        operation.setdefault("diff", "")
    return {"operation": operation}


def _search_fields(arguments: Json) -> Json:
    return {"execution": "client", "arguments": arguments}


FUNCTION_CALL = CallKind(
    item_type="function_call",
    id_prefix="fc_",
    to_arguments=_function_arguments,
    to_fields=_function_fields,
)
CUSTOM_CALL = CallKind(
    item_type="custom_tool_call",
    id_prefix="ctc_",
    to_arguments=_custom_arguments,
    to_fields=_custom_fields,
)
# The keys are the types of the tools.
CALL_KINDS = {
    "function": FUNCTION_CALL,
    "custom": CUSTOM_CALL,
    "shell": CallKind(
        item_type="shell_call",
        id_prefix="sh_",
        function_name="shell",
        to_arguments=_shell_arguments,
        to_fields=_shell_fields,
    ),
    "local_shell": CallKind(
        item_type="local_shell_call",
        id_prefix="lsh_",
        function_name="local_shell",
        to_arguments=_local_shell_arguments,
        to_fields=_local_shell_fields,
    ),
    "apply_patch": CallKind(
        item_type="apply_patch_call",
        id_prefix="apc_",
        function_name="apply_patch",
        to_arguments=_patch_arguments,
        to_fields=_patch_fields,
    ),
    "tool_search": CallKind(
        item_type="tool_search_call",
        id_prefix="tsc_",
        function_name="tool_search",
        to_arguments=_function_arguments,
        to_fields=_search_fields,
    ),
}

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_INTEGER = {"type": "integer"}


def _object(properties: Json, *, required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


# OpenAI's models are trained on these tools, so requests carry no description of them.
_BUILT_IN_DESCRIPTIONS = {
    "shell": "Runs shell commands on the user's machine, one after another, and returns their output.",
    "local_shell": "Runs a program on the user's machine. `command` is the program, followed by its arguments.",
    "apply_patch": (
        "Creates, updates or deletes one file. To create a file, `diff` is its content with + before every line. To "
        "update a file, `diff` has one or more hunks. A hunk is the line @@ and then the changed lines with about "
        "three lines of context, each starting with a space (kept), - (removed) or + (added). Use no line numbers."
    ),
    "tool_search": "Searches for more tools, which can then be called.",
}
_BUILT_IN_PARAMETERS = {
    "shell": _object(
        {"commands": _TEXTS, "timeout_ms": _INTEGER, "max_output_length": _INTEGER},
        required=["commands"],
    ),
    "local_shell": _object(
        {"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _INTEGER},
        required=["command"],
    ),
    "apply_patch": _object(
        {"type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _TEXT, "diff": _TEXT},
        required=["type", "path"],
    ),
    "tool_search": _object({"query": _TEXT}, required=["query"]),
}


@attrs.frozen
class ClientTool:
    """A tool that the client runs."""

    function: Json  # The model sees this definition.
    is_strict: bool
    kind: CallKind
    naming_fields: Json  # The `name` and `namespace` of a call item, where the item has them.

    @property
    def name(self) -> str:
        """The name that the model calls."""
        return field(self.function["function"], "name", str)


def flat_name(named: Json) -> str:
    """Returns the name that the model calls for a tool, a call or a reference, which may be in a namespace."""
    namespace = field(named, "namespace", str, "")
    name = field(named, "name", str)
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponsesTools:
    """The tools in force as a request's items are read in order. Items can add and remove tools."""

    def __init__(self, declared: object) -> None:
        self.by_name: dict[str, ClientTool] = {}
        self._removed: set[str] = set()
        self.shown_in_messages: set[str] = set()
        self.skipped: list[str] = []
        self.declare(declared)

    @property
    def functions(self) -> list[Json]:
        """The tools that the model may call in its reply."""
        in_force = (tool for name, tool in self.by_name.items() if name not in self._removed)
        return [tool.function | {"strict": tool.is_strict} for tool in in_force]

    def declare(self, definitions: object, namespace: str | None = None) -> list[ClientTool]:
        """Puts tools in force, and returns those that are not skipped."""
        declared = []
        for definition in objects(definitions, "tools"):
            kind = field(definition, "type", str, "function")
            if kind == "namespace":
                declared += self.declare(_namespace_members(definition), field(definition, "name", str))
            elif _is_run_by_client(kind, definition):
                tool = _client_tool(kind, definition, namespace)
                self._add(tool)
                declared.append(tool)
            else:
                self.skipped.append(kind)
        return declared

    def declare_found(self, definitions: object) -> str:
        """Puts the tools that a search has found in force, and returns the search's result for the model.

        A tool that is new stands only in that result. Among the other tools, it would change the start of the prompt.
        """
        known = set(self.by_name)
        found = self.declare(definitions)
        self.shown_in_messages.update(tool.name for tool in found if tool.name not in known)
        lines = [json.dumps(tool.function, ensure_ascii=False) for tool in found]
        return "\n".join(lines) or "No tools were found."

    def update(self, change: Json) -> None:
        """Applies the `tools` of a `configuration_update` item."""
        if change.get("replace") is not None:
            self._removed.update(self.by_name)
        for reference in objects(change.get("remove"), "remove"):
            self._removed.update(self._names_for(reference))
        for entry in objects(change.get("replace") or change.get("add"), "The tools of a configuration_update"):
            if "definition" in entry:
                self.declare([entry["definition"]])
            else:
                self._removed.difference_update(self._names_for(field(entry, "reference", dict)))

    def choice(self, choice: str | Json) -> str | Json:
        """Returns a `tool_choice` with each tool in it named as the function that stands for the tool."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") == "allowed_tools":
            references = objects(choice.get("tools"), "The tools of tool_choice")
            names = [name for reference in references for name in self._names_for(reference)]
            return choice | {"tools": [{"type": "function", "name": name} for name in names]}
        names = self._names_for(choice)
        if len(names) != 1:
            raise RequestError(f"tool_choice has the type {quoted(choice.get('type'))}, which Strata cannot call.")
        return {"name": names[0]}

    def _add(self, tool: ClientTool) -> None:
        earlier = self.by_name.get(tool.name, tool)
        if earlier.kind != tool.kind or earlier.naming_fields != tool.naming_fields:
            raise RequestError(f"Two different tools would both be called {quoted(tool.name)}. Rename one of them.")
        self.by_name[tool.name] = tool
        self._removed.discard(tool.name)

    def _names_for(self, reference: Json) -> list[str]:
        """Returns the names of the functions that a reference means. A skipped tool has none."""
        kind = field(reference, "type", str, "function")
        if kind == "namespace":
            namespace = field(reference, "name", str)
            return [name for name, tool in self.by_name.items() if tool.naming_fields.get("namespace") == namespace]
        if kind in CALL_KINDS:
            return [CALL_KINDS[kind].function_name or flat_name(reference)]
        return []


def _namespace_members(namespace: Json) -> Iterable[Json]:
    """Returns the tools of a namespace. Its description can be long, so only the first tool carries it."""
    members = objects(namespace.get("tools"), "tools")
    if members:
        descriptions = [field(described, "description", str, "") for described in (namespace, members[0])]
        members[0] = members[0] | {"description": join_lines(*descriptions)}
    return members


def _is_run_by_client(kind: str, definition: Json) -> bool:
    if kind == "tool_search":
        return definition.get("execution") == "client"
    if kind == "shell":
        return field(field(definition, "environment", dict, {}), "type", str, "local") == "local"
    return kind in CALL_KINDS


def _client_tool(kind: str, definition: Json, namespace: str | None) -> ClientTool:
    if kind in _BUILT_IN_DESCRIPTIONS:
        return _built_in_tool(kind, definition)
    naming_fields = {"name": field(definition, "name", str)}
    if namespace:
        naming_fields["namespace"] = namespace
    name = flat_name(naming_fields)
    if kind == "custom":
        function = custom_tool_function(name, definition)
    else:
        function = function_tool(name, field(definition, "description", str, ""), definition.get("parameters"))
    is_strict = field(definition, "strict", bool, False)
    return ClientTool(function, is_strict=is_strict, kind=CALL_KINDS[kind], naming_fields=naming_fields)


def _built_in_tool(kind: str, definition: Json) -> ClientTool:
    description = field(definition, "description", str, _BUILT_IN_DESCRIPTIONS[kind])
    if skills := field(definition, "environment", dict, {}).get("skills"):
        description += f"\n\nRead SKILL.md in a skill's path to use it: {json.dumps(skills, ensure_ascii=False)}"
    function = function_tool(kind, description, definition.get("parameters") or _BUILT_IN_PARAMETERS[kind])
    # A client cannot even parse an action or an operation of another shape. A search's arguments can be any object.
    is_strict = kind != "tool_search"
    return ClientTool(function, is_strict=is_strict, kind=CALL_KINDS[kind], naming_fields={})
