"""Calls the HTTP API, and checks each answer against the OpenAPI file."""

import http.client
import json
import re
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import jsonschema

from tests.support.farms import TOKEN
from tunefarm_tracker.web.api import DESCRIPTION, PREFIX

SPEC = json.loads(DESCRIPTION.read_text())


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def resolved(part):
    while "$ref" in part:
        _, _, kind, name = part["$ref"].split("/")
        part = SPEC["components"][kind][name]
    return part


def connect(rig):
    return http.client.HTTPConnection(urlsplit(rig.tracker.http).netloc, timeout=120)


def send(rig, method, path, token=TOKEN, body=None, headers=()):
    connection, authorization = connect(rig), {"Authorization": f"Bearer {token}"} if token else {}
    try:
        connection.request(method, path, body, {**authorization, **dict(headers)})
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def call(rig, method, path, status=200, token=TOKEN, body=None, headers=(), **parameters):
    body = json.dumps(body) if isinstance(body, dict) else body
    url = f"{PREFIX}{path}?{urlencode(parameters, doseq=True)}".rstrip("?")
    answer = send(rig, method, url, token, body, headers)
    assert answer.status == status, answer.body
    (route,) = (one for one in SPEC["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", one), path.partition("?")[0]))
    responses = SPEC["paths"][route][method.lower()]["responses"]
    described = resolved(responses["default" if status == 500 else str(status)])
    if schema := described["content"][answer.headers.get_content_type()].get("schema"):
        jsonschema.Draft202012Validator({**schema, "components": SPEC["components"]}).validate(answer.json)
    assert all(name in answer.headers for name, one in described.get("headers", {}).items() if one.get("required"))
    return answer
