"""Reads the fields that the HTTP APIs share: sampling, reasoning, the answer's format and custom tools.

Clients are written for many servers, so every route accepts every known spelling of these fields.
"""

import json
from collections.abc import Sequence

import attrs

from strata.errors import RequestError
from strata.text.messages import ChatRequest, Json, field, function_tool, optional, quoted
from strata.text.sampling import Sampling, bias_of
from strata.text.turns import CUSTOM_INPUT

_SAMPLING_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "stop_sequences": "stop",
}
# Those of llama-server, vLLM, Ollama and text-generation-webui.
_IGNORED_SAMPLING_FIELDS = (
    *("samplers", "sampler_order", "sampler_priority", "temperature_last", "min_keep", "n_probs", "n_keep"),
    *("typical_p", "typical", "typ_p", "tfs", "tfs_z", "top_a", "top_n_sigma", "epsilon_cutoff", "eta_cutoff"),
    *("mirostat", "mirostat_mode", "mirostat_tau", "mirostat_eta", "adaptive_target", "adaptive_decay"),
    *("dynatemp_range", "dynatemp_exponent", "dynamic_temperature", "smoothing_factor"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("xtc_probability", "xtc_threshold", "no_repeat_ngram_size", "repetition_penalty_range", "penalize_nl"),
    *("min_tokens", "stop_token_ids", "bad_words", "allowed_token_ids", "use_beam_search", "length_penalty"),
)
_NO_TOKEN_LIMIT = -1  # This is llama-server's value for a reply that may fill the context.
# Anthropic's `between_tools` allows progress updates between calls, but no reasoning.
_THINKING_OFF_TYPES = ("disabled", "between_tools")
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


@attrs.frozen
class ChatBody:
    """A request's body in Strata's terms."""

    request: ChatRequest
    # The types of the declared tools that the model is not offered. The reply reports them.
    skipped_tools: Sequence[str] = ()


@attrs.frozen(kw_only=True)
class ReasoningOptions:
    """What a body says about reasoning. None stands for a point on which the body is silent."""

    is_enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None


def refuse_unsupported(body: Json, **harmless_values: Sequence[object]) -> None:
    """Refuses fields that would change the answer and that Strata cannot honour, unless they ask for nothing."""
    for name, values in harmless_values.items():
        if body.get(name) not in (None, *values):
            raise RequestError(f"Strata cannot honour this value of {name}. Leave the field out.")


def sampling_options(body: Json, *, logprobs: object = None) -> Json:
    """Returns the options for `Sampling.with_options`. The caller reads `logprobs`, which differs between APIs."""
    refuse_unsupported(body, grammar=[""], chat_template=[""])
    options = {name: body.get(name) for name in attrs.fields_dict(Sampling)}
    options["logprobs"] = logprobs
    for alias, name in _SAMPLING_ALIASES.items():
        if body.get(alias) is not None:
            options[name] = body[alias]
    if options["max_tokens"] == _NO_TOKEN_LIMIT:
        options["max_tokens"] = None
    if not isinstance(options["logit_bias"], list):  # The Preparer reads a list, in which a text may stand for tokens.
        options["logit_bias"] = _biases_by_token(field(body, "logit_bias", dict, {}))
    return options


def _biases_by_token(biases: Json) -> dict[int, object]:
    try:
        return {int(token): bias_of(value) for token, value in biases.items()}
    except ValueError:
        raise RequestError("The keys of logit_bias must be token ids.") from None


def ignored_sampling_fields(body: Json) -> list[str]:
    """Returns the names of the body's fields that other servers sample by, and that have no effect here."""
    return [name for name in _IGNORED_SAMPLING_FIELDS if body.get(name) is not None]


def reasoning_options(body: Json) -> ReasoningOptions:
    """Reads the spellings of OpenAI, Anthropic, OpenRouter, Ollama, Qwen's API and llama-server.

    If the switches disagree, reasoning is off.
    """
    reasoning = _switch_or_object(body, "reasoning")
    thinking = _switch_or_object(body, "thinking")
    switches = [
        optional(body, "enable_thinking", bool),
        optional(reasoning, "enabled", bool),
        optional(thinking, "enabled", bool),
    ]
    efforts = [
        effort_at(body, "reasoning_effort"),
        effort_at(reasoning, "effort"),
        effort_at(field(body, "output_config", dict, {}), "effort"),
    ]
    budgets = [
        optional(body, "reasoning_budget_tokens", int),
        optional(thinking, "budget_tokens", int),
        optional(reasoning, "max_tokens", int),
    ]
    if thinking.get("type") is not None:
        switches.append(thinking["type"] not in _THINKING_OFF_TYPES)
    if isinstance(body.get("think"), str):
        efforts.append(body["think"])
    else:
        switches.append(optional(body, "think", bool))

    given_switches = [switch for switch in switches if switch is not None]
    return ReasoningOptions(
        is_enabled=all(given_switches) if given_switches else None,
        effort=next((effort for effort in efforts if effort), None),
        budget=next((budget for budget in budgets if budget is not None), None),
    )


def effort_at(body: Json, name: str) -> str | None:
    """Returns a field that holds a reasoning effort, which for some models may be a number."""
    return str(body[name]) if type(body.get(name)) is int else optional(body, name, str)


def _switch_or_object(body: Json, name: str) -> Json:
    if isinstance(body.get(name), bool):
        return {"enabled": body[name]}
    return field(body, name, dict, {})


def schema_of(answer_format: Json) -> Json | None:
    """Returns the JSON schema that an answer's format asks for, or None for free text."""
    kind = field(answer_format, "type", str, "text")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise RequestError(f"Strata cannot honour the format {quoted(kind)}. Use text, json_object or json_schema.")
    default = {"type": "object"} if kind == "json_object" else None
    # Chat Completions nests the schema one level deeper than the other APIs do.
    holder = field(answer_format, "json_schema", dict, answer_format)
    return field(holder, "schema", dict, default)


def custom_tool_function(name: str, tool: Json) -> Json:
    """Returns the function that stands for one of OpenAI's custom tools. Its one parameter takes the free text."""
    description = field(tool, "description", str, "")
    input_format = field(tool, "format", dict, {})
    # Chat Completions nests the grammar one level deeper than Responses does.
    grammar = field(field(input_format, "grammar", dict, input_format), "definition", str, "")
    if grammar:
        description += f"\n\nThe input follows this grammar:\n{grammar}"
    return function_tool(name, description, _CUSTOM_PARAMETERS)


def custom_tool_input(arguments: Json) -> str:
    """Returns the free text of a call to a custom tool, even if the model gave the parameter another name."""
    value = arguments.get(CUSTOM_INPUT, next(iter(arguments.values()), ""))
    return value if isinstance(value, str) else json.dumps(value)
