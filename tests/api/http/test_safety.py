"""The server's key, its Host and Origin checks, and its limits."""

import gzip
import json

import httpx
import pytest

from strata.api.http.exchange import MAX_BODY_BYTES
from support.serving import ROUTES, asking, serving

KEY = {"authorization": "Bearer k3y"}


@pytest.fixture(scope="module")
def http(models):
    allowed = ["--allow-host", "Box.lan", "--allow-origin", "https://chat.example/"]
    with serving("-m", models["granitemoe"], "--api-key", "k3y", *allowed) as url, httpx.Client(base_url=url) as http:
        yield http


@pytest.mark.parametrize("route", ROUTES)
def test_the_key_is_asked_for_in_each_apis_shape(http, route):
    for headers in [{}, {"authorization": "Bearer k3"}, {"authorization": "Basic k3y"}, {"x-api-key": b"\xff"}]:
        response = http.post(route, json=asking(route), headers=headers)
        assert response.status_code == 401 and "API key" in response.json()["error"]["message"]
        assert (response.json()["error"]["type"] == "authentication_error") == (route == "/v1/messages")
    for headers in [KEY, {"x-api-key": "k3y", "authorization": "Bearer other"}]:
        assert http.post(route, json=asking(route, max_tokens=1), headers=headers).status_code == 200


def test_only_the_health_check_and_the_page_need_no_key(http):
    assert [http.get(path).status_code for path in ("/health", "/", "/page/../props")] == [200, 200, 401]
    for path in ("/v1/models", "/props", "/slots", "/metrics", "/stats"):
        assert (http.get(path).status_code, http.get(path, headers=KEY).status_code) == (401, 200)


@pytest.mark.parametrize(
    "headers, status",
    [
        *[({"host": host}, 200) for host in ("localhost:1", "[::1]:80", "192.168.0.9", "box.lan:8080")],
        *[({"host": host}, 403) for host in ("site.invalid", "localhost.site.invalid", "127.0.0.1.site.invalid")],
        *[({"origin": origin}, 403) for origin in ("http://site.invalid", "null", "http://localhost:3", "")],
        ({"host": "site.invalid", "origin": "http://site.invalid"}, 403),
        ({"host": "localhost:3", "origin": "http://localhost:3"}, 200),
        ({"origin": "https://chat.example"}, 200),
    ],
)
def test_other_sites_are_refused(http, headers, status):
    response = http.post("/tokenize", content="{}", headers=KEY | {"content-type": "text/plain"} | headers)
    assert response.status_code == status
    allowed = response.headers.get("access-control-allow-origin")
    assert allowed == ("https://chat.example" if "chat" in headers.get("origin", "") else None)


def test_an_allowed_origins_preflight_needs_no_key(http):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert http.options(ROUTES[0], headers=asks | {"origin": "https://chat.example"}).status_code == 200
    assert http.options(ROUTES[0], headers=asks | {"origin": "http://site.invalid"}).status_code == 403


def test_a_zipped_body_is_read_up_to_the_same_limit(http):
    def post(body, encoding="gzip"):
        return http.post("/v1/messages", content=body, headers=KEY | {"content-encoding": encoding})

    body = json.dumps(asking("/v1/messages", max_tokens=1)).encode()
    assert post(gzip.compress(body)).status_code == 200
    assert (post(body).status_code, post(body, "br").status_code) == (400, 415)
    response = post(gzip.compress(body + b" " * MAX_BODY_BYTES, 1))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("depth, status", [(60, 200), (70, 400), (100_000, 400)])
def test_nesting_is_bounded(http, depth, status):
    response = http.post("/tokenize", content='{"zzz": ' + "[" * depth + "]" * depth + "}", headers=KEY)
    assert response.status_code == status and (status == 200 or "nested more than 64" in response.text)


def test_listening_beyond_loopback_without_a_key_is_warned_of(models):
    with serving("-m", models["granitemoe"], "--host", "0.0.0.0", log=(log := [])):
        assert "Pass --api-key" in "".join(log)
