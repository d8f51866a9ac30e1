"""Describe an OpenAPI document. Titles, descriptions, tags and operation ids are prose, and are left out."""

import json

_CONSTRAINTS = (
    "default", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "maxLength",
)  # fmt: skip


def describe_openapi(document):
    schemas, lines = document["components"]["schemas"], set()
    for route, operations in document["paths"].items():
        for method, operation in operations.items():
            lines.update(_describe_operation(f"{method.upper()} {route}", operation, schemas))
    for scheme in document["components"]["securitySchemes"].values():
        lines.add(f"security scheme: {scheme['type']} {scheme['scheme']}")
    return lines


def _describe_operation(name, operation, schemas):
    parameters, body = operation.get("parameters", []), operation.get("requestBody", {})
    # One line, so that a new required input counts as a change.
    required_inputs = sorted(parameter["name"] for parameter in parameters if parameter.get("required"))
    yield f"{name} requires {required_inputs + ['body'] * body.get('required', False)}"
    for parameter in parameters:
        path = f"{name} {parameter['in']} {parameter['name']}"
        yield from _describe_schema(path, parameter["schema"], schemas, is_request=True)
    for media_type, content in body.get("content", {}).items():
        yield from _describe_schema(f"{name} {media_type} $", content["schema"], schemas, is_request=True)
        if media_type == "multipart/form-data":
            yield from _describe_single_fields(f"{name} {media_type} $", content["schema"], schemas)
    for status_code, response in operation["responses"].items():
        yield f"{name} -> {status_code}"
        for media_type, content in response.get("content", {}).items():
            path = f"{name} -> {status_code} {media_type.removeprefix('application/')} $"
            yield from _describe_schema(path, content.get("schema", {}), schemas, is_request=False)


def _describe_single_fields(path, form_schema, schemas):
    """An array in a form is a repeated field, so it also accepts what a single field of its item type did."""
    (form,) = _resolve_alternatives(form_schema, schemas)
    for field, schema in form["properties"].items():
        alternatives = [node.get("items", node) for node in _resolve_alternatives(schema, schemas)]
        yield from _describe_schema(f"{path}.{field}", {"anyOf": alternatives}, schemas, is_request=True)


def _resolve_alternatives(schema, schemas):
    if "$ref" in schema:
        return _resolve_alternatives(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    if "anyOf" in schema:
        return [resolved for option in schema["anyOf"] for resolved in _resolve_alternatives(option, schemas)]
    return [schema]


def _describe_schema(path, schema, schemas, *, is_request):
    alternatives = _resolve_alternatives(schema, schemas)
    yield f"{path}: {' | '.join(sorted({alternative.get('type', 'any') for alternative in alternatives}))}"
    for node in (schema, *alternatives):
        for key in _CONSTRAINTS:
            if (value := node.get(key)) is not None:
                yield f"{path} {key} {json.dumps(float(value) if type(value) is int else value)}"
    for node in alternatives:
        yield from (f"{path} = {json.dumps(value)}" for value in node.get("enum", []))
        required_fields = sorted(node.get("required", []))
        if is_request and "properties" in node:
            yield f"{path} requires {required_fields}"
        else:
            yield from (f"{path}.{field} is required" for field in required_fields)
        children = {f".{field}": child for field, child in node.get("properties", {}).items()}
        children |= {f"[{index}]": child for index, child in enumerate(node.get("prefixItems", []))}
        children |= {"[]": node.get("items"), ".*": node.get("additionalProperties")}
        for suffix, child in children.items():
            if isinstance(child, dict):
                yield from _describe_schema(path + suffix, child, schemas, is_request=is_request)
