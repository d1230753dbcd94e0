"""The spellings of a model on Hugging Face."""

import json

import pytest

from strata import SetupError
from strata.api.cli.arguments import parse_arguments
from strata.files.hub_name import ISTA, ISTA_CODER, UNSLOTH, parse_hub_name
from strata.settings.config_file import read_config

PAGE = "https://huggingface.co/own/m-GGUF"
SPELLINGS = {
    "own/m-GGUF": "own/m-GGUF",
    " own/m-GGUF:q4_k_m ": "own/m-GGUF:Q4_K_M",
    "iq3_xxs": f"{ISTA}:IQ3_XXS",
    "IQ1_M": f"{ISTA_CODER}:IQ1_M",
    "UD-Q4_K_XL": f"{UNSLOTH}:UD-Q4_K_XL",
    "hf.co/own/m-GGUF:Q4_K_M": "own/m-GGUF:Q4_K_M",
    "hf.co/own/m-GGUF:latest": "own/m-GGUF",
    "hf.co/own/m": "own/m",
    "huggingface.co/own/m-GGUF:m-Q4_K_M.gguf": "own/m-GGUF:M-Q4_K_M",
    PAGE: "own/m-GGUF",
    PAGE + "/#files": "own/m-GGUF",
    PAGE + "?local-app=ollama": "own/m-GGUF",
    PAGE + "/tree/main": "own/m-GGUF",
    PAGE + "/tree/main/IQ3_S/": "own/m-GGUF:IQ3_S",
    PAGE + "/blob/main/IQ3_S/m-IQ3_S-00002-of-00002.gguf": "own/m-GGUF:M-IQ3_S",
    PAGE + "/resolve/main/m.Q8_0.gguf?download=true": "own/m-GGUF:M.Q8_0",
    PAGE + "?show_file_info=IQ3_S%2Fm-IQ3_S-00001-of-00002.gguf": "own/m-GGUF:M-IQ3_S",
}


@pytest.mark.parametrize("spelling, meant", SPELLINGS.items())
def test_a_spelling_names_its_model_in_a_flag_a_word_and_a_config(tmp_path, spelling, meant):
    assert str(parse_hub_name(spelling)) == meant
    assert parse_arguments(["run", spelling, "Hello"]).flags == [("-m", spelling)]
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model": spelling, "mtp": spelling}))
    assert [given.value for given in read_config(config).values.values()] == [spelling] * 2


@pytest.mark.parametrize(
    "text",
    [
        "folder/m.gguf",
        "own/m:..",
        "../m",
        "https://huggingface.co/own",
        "https://huggingface.co/datasets/own/data",
        "https://huggingface.co/own/m/tree/main/%2E%2E",
        "https://huggingface.co.example/own/m",
    ],
)
def test_other_texts_name_no_model(text):
    assert parse_hub_name(text) is None


def test_an_address_of_another_revision_is_not_taken_for_the_newest():
    with pytest.raises(SetupError, match="names the revision '38bb39e'"):
        parse_hub_name(PAGE + "/blob/38bb39e/m.gguf")
