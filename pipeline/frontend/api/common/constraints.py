"""The fields that ask for structured output, under the names that other servers give them too."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from pipeline.errors import RequestError
from pipeline.frontend.api.common.chat import as_json
from pipeline.frontend.http.parsing import check_json_limits
from pipeline.frontend.requests.generation import Options
from pipeline.messages.base import Json
from pipeline.messages.tokenize import Constraint

ANY_OBJECT = {"type": "object"}
Kind = Literal["json", "regex", "choice", "grammar"]
# For each kind of constraint, its top-level fields.
FIELDS: dict[Kind, tuple[str, ...]] = {
    "json": ("guided_json", "json_schema"),
    "regex": ("guided_regex", "regex"),
    "choice": ("guided_choice",),
    "grammar": ("guided_grammar", "grammar", "ebnf"),
}
Choices = Annotated[list[str], Meta(min_length=1, max_length=16384)]


class _NamedSchema(Struct):
    schema: Json | None = None


class Format(Struct):
    """An output format. Chat nests the schema in `json_schema`; other APIs and llama.cpp do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: Json | None = None

    def constraint(self, field: str) -> Constraint | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise RequestError(f"`{field}` has the type json_schema, and no schema.", field)
        if self.type == "text":
            return None
        return Constraint("json", as_json(ANY_OBJECT if schema is None else schema), field)


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class ConstrainedOptions(Options, kw_only=True):
    """Sampling options, with at most one constraint on the output."""

    response_format: Format | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: Json | str | None = None
    json_schema: Json | str | None = None
    guided_regex: str | None = None
    regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    def constraint(self) -> Constraint | None:
        nested = self.structured_outputs or _StructuredOutputs()
        found = [
            self.response_format and self.response_format.constraint("response_format"),
            _given("json", ANY_OBJECT if nested.json_object else None, "structured_outputs"),
            *(_given(kind, getattr(nested, kind), "structured_outputs") for kind in FIELDS),
            *(_given(kind, getattr(self, name), name) for kind in FIELDS for name in FIELDS[kind]),
        ]
        given = [each for each in found if each]
        if len(given) > 1:
            message = f"`{given[0].field}` and `{given[1].field}` are both constraints: give one."
            raise RequestError(message, given[0].field)
        return given[0] if given else None


def _given(kind: Kind, value: Any, field: str) -> Constraint | None:
    if value is None or (kind == "grammar" and not value):  # llama.cpp's clients send ""
        return None
    if kind == "json" and isinstance(value, str):
        check_json_limits(value.encode(), f"`{field}`", field)
        try:
            value = msgspec.json.decode(value, type=Json)
        except msgspec.DecodeError as error:
            raise RequestError(f"`{field}` is not a JSON schema: {error}.", field) from None
    return Constraint(kind, value if isinstance(value, str) else as_json(value), field)
