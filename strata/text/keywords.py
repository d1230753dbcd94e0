"""The keywords of JSON schema that can forbid a value."""

from typing import Any

from strata.text.tool_schemas import ALL_TYPES

# These two keywords are Strata's own. Negation produces them, since a grammar can subtract texts.
EXCLUDED_STRINGS = "x-strata-excluded-strings"
EXCLUDED_PATTERN = "x-strata-excluded-pattern"

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# The keywords that can forbid a value, and what each must hold. Any other keyword is an annotation.
KEYWORD_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "dependencies"], (dict,)),
    **dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], _SCHEMA),
    **dict.fromkeys(["additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems"], _SCHEMA),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], (int,)),
    **dict.fromkeys(["$ref", "$dynamicRef", "$recursiveRef", "pattern", "format", EXCLUDED_PATTERN], (str,)),
    **dict.fromkeys(NUMBER_KEYWORDS, _NUMBER),
    "const": (object,),
    "items": (dict, bool, list),
    "type": (str, list),
    "uniqueItems": (bool,),
    EXCLUDED_STRINGS: (list,),
}


def named_types(named: str | list[Any]) -> frozenset[str]:
    """Returns the types that a `type` keyword allows. `number` includes `integer`."""
    types = ALL_TYPES.intersection(map(str, named if isinstance(named, list) else [named]))
    return types | {"integer"} if "number" in types else types
