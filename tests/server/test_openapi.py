"""/docs says what the server takes."""

import json

import pytest
from jsonschema import Draft202012Validator

from kdtree_jax.errors import UserError
from kdtree_jax.server.app import POSTS
from kdtree_jax.server.errors import HttpError
from tests.support import scripted_model

TURNS = [{"role": "user", "content": "Hi"}]
SMALLEST = {
    "prompt": "a",
    "messages": TURNS,
    "tokens": [1],
}
# One of each JSON type, and values that particular fields need.
VALUES = [
    *(None, True, False, 0, 1, 0.5, "a", "", [], [1], ["a"], [[1]], {}, {"1": 1}, TURNS),
    *("auto", "none", "m", {"type": "text"}, {"type": "enabled"}, {"type": "json_object"}),
]


@pytest.fixture(scope="module")
def document(shared_server):
    return shared_server.ok("/openapi.json")


def test_the_page_shows_a_document_that_has_every_route(remote, document):
    assert "url: 'openapi.json'" in remote.ok("/docs")
    routes = remote.server.app.routes
    served = {(route.path_format, method.lower()) for route in routes for method in route.methods}
    paths = document["paths"]
    assert {(path, method) for path in paths for method in paths[path]} == served
    assert all(paths[path][method]["summary"] for path, method in served)


def test_every_declared_field_has_a_type(document):
    for name, schema in document["components"]["schemas"].items():
        Draft202012Validator.check_schema(schema)
        assert schema["additionalProperties"] is False
        for key, field in schema["properties"].items():
            if "does not change the answer" not in field.get("description", ""):
                branches = field.get("anyOf", [field])
                assert all(each.keys() & {"type", "enum", "$ref"} for each in branches), (name, key)


@pytest.mark.parametrize("path", [path for path in POSTS if not path.endswith("/render")])
def test_a_schema_and_the_server_agree(document, scripted_folder, path):
    """What the server takes fits the schema, and it takes some value of every field there.

    Being lenient, it also reads 0 and 1 as false and true, and anything empty as absent.
    """
    model = scripted_model.served(scripted_folder)
    reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    schema = document["components"]["schemas"][reference["schema"]["$ref"].rpartition("/")[2]]
    validator = Draft202012Validator(schema | {"components": document["components"]})
    base = {key: SMALLEST[key] for key in schema.get("required", ())}
    base = base or {"/v1/responses": {"input": "a"}, "/tokenize": {"messages": TURNS}}[path]

    def is_taken(body):
        try:
            POSTS[path].parse(json.dumps(body).encode()).prepare(model)
        except (UserError, HttpError):
            return False
        return True

    assert not is_taken(base | {"other": 1}) and not validator.is_valid(base | {"other": 1})
    for key in schema["properties"]:
        taken = [value for value in VALUES if is_taken(base | {key: value})]
        assert taken, key
        misfits = [value for value in taken if not validator.is_valid(base | {key: value})]
        assert all(not value or value in (0, 1) for value in misfits), (key, misfits)
