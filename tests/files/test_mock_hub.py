"""The mock hub takes the real one's place entirely. A second mock plays the address that must not be reached."""

import subprocess

import httpx
import huggingface_hub
import pytest

from support.mock_hub import hub_in_place, serve_hub
from support.network_guard import StrayRequest


def test_every_address_of_the_library_is_the_mocks(tmp_path):
    with hub_in_place(tmp_path) as hub:
        assert huggingface_hub.hf_hub_url("own/model", "m.gguf") == f"{hub.url}/own/model/resolve/main/m.gguf"
        assert huggingface_hub.HfApi().endpoint == hub.url
        assert huggingface_hub.hf_api.api.endpoint == hub.url


def test_a_request_to_another_address_is_stopped_before_it_is_sent(tmp_path):
    with serve_hub() as other, hub_in_place(tmp_path) as hub:
        for get in (httpx.get, huggingface_hub.get_session().get):
            assert get(hub.url).status_code == 404
            for url in (other.url, f"http://localhost:{other.server_port}"):
                with pytest.raises(StrayRequest):
                    get(url)
        assert hub.strays == [other.server_address, "localhost"] * 2
        assert other.requests == 0
        hub.strays.clear()


def test_a_child_process_is_confined_too(tmp_path):
    with serve_hub() as other, hub_in_place(tmp_path) as hub:
        child = subprocess.run([*hub.strata, "calibrate", "--url", other.url], capture_output=True, text=True)
        assert "StrayRequest" in child.stderr
        assert other.requests == 0
