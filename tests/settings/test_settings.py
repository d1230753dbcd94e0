"""Flags, variables and configs: what each may hold, which wins, and what is said of the rest."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import SetupError
from strata.api.cli.main import main
from strata.settings import sampling_options, upstream
from strata.settings.config_file import KEYS, SAMPLING_KEYS, read_config
from strata.settings.configuration import Configuration
from strata.settings.fields import FIELDS
from strata.settings.rules import flag
from strata.settings.sources import FLAGS, VARIABLES, Layer, read_keywords
from strata.text.sampling import Sampling
from support.processes import IS_WINDOWS
from support.serving import strata

DOCS = Path(__file__).parents[2] / "docs"
SECRET = "sk-9f8e7d"


def written(folder, config):
    path = folder / "strata.json"
    path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    return path


@pytest.fixture
def check(models, tmp_path, capsys, caplog):
    """Runs `strata check`, and returns its status and all that it said."""

    def run(*arguments, config=None, command="check"):
        named = [] if config is None else ["--config", written(tmp_path, config)]
        status = main(map(str, [command, "-m", models["granitemoe"], "--device", "cpu", *named, *arguments]))
        return status, "".join(capsys.readouterr()) + "\n".join(caplog.messages)

    return run


@pytest.mark.parametrize("command", ["serve", "check"])
def test_straydogs_flag_for_a_check_is_taken(check, command):
    status, said = check("--check-model", command=command)
    assert status == 0
    assert "It will load" in said


def test_a_flag_beats_a_variable_and_a_variable_beats_the_file(check, monkeypatch):
    monkeypatch.setenv("STRATA_MAX_CONTEXT", "150")
    monkeypatch.setenv("STRATA_KV", "fp16")
    config = {"args": ["--max-context", "100", "--kv", "q4_0", "--spec", 2], "parallel": 2, "env": {"STRATA_RAM": 9}}
    status, said = check("--ctx-size", 200, config=config)
    assert status == 0
    assert "context 200, fp16 KV, 2 at once" in said
    for line in [
        "max_context = 200 (flag --ctx-size)",
        "kv = fp16 (variable STRATA_KV)",
        "spec = 2 (config --spec)",
        "parallel = 2 (config parallel)",
        "ram = 9.0 (config STRATA_RAM)",
        "prompt_cache = 6 (default)",
        "kv = q4_0 (config --kv) has no effect: variable STRATA_KV beats it",
    ]:
        assert line in said


def test_all_that_upstream_users_write_works_or_is_named_with_its_reason(check):
    args = (
        "--pool-workers 0 --kv-grow --kv k8v4 --vram-reserve-mib 300 --spec 4 --spec-min-p 0.5 --prefill auto:16384 "
        "--expert-cache auto --expert-cache-per-layer --prompt-cache 3 --conversation-cache-mib 64 --pcie-frac 0.20 "
        "--conversation-cache-slots 4 --adapt-async 1 --prefill-head-alias --kv-resident 32768 --vram 5.5 --mtp"
    )
    working = {"STRATA_DECODE_TIMING": 1, "STRATA_PREFILL_CPU_SHARE": "auto", "STRATA_PREFILL_CPU_SHARE_MAX": 4096}
    working |= {"STRATA_ROUTE_TAIL_SKIP": "7", "STRATA_ROUTE_RESIDENT": 0.25, "STRAYDOG_LAYER_PREFILL_ROWS": 512}
    unused = [name for name in upstream.UNUSED if name.startswith("STRA")]
    config = {"args": args.split(), "env": working | dict.fromkeys(unused, "1"), "exe": "strata.exe", "api_key": ""}
    status, said = check("--check-model", config=config | {"lib_dirs": ["a"], "later_key": 1}, command="serve")
    assert status == 0
    assert "It will load" in said
    assert "'later_key' is no key of Strata, and is unused" in said
    for name in [*unused, "--kv-grow", "--adapt-async", "--prefill-head-alias", "exe", "lib_dirs"]:
        assert said.count(f"{name} {upstream.UNUSED[name]}") == 1
    assert "STRATA_PF_GEMM is not supported" in said
    for line in ["pool_workers = auto", "expert_cache_per_layer = 1", "route_resident = 0.25", "pcie_frac = 0.2"]:
        assert f"{line} (config" in said


def test_what_is_not_supported_is_never_called_not_needed():
    for name in ("--split-device", "STRATA_PF_GEMM", "--no-kv-grow", "--no-prefill-borrow"):
        assert upstream.UNUSED[name].startswith("is not supported")


@pytest.mark.parametrize("is_in_config", [False, True])
def test_llama_servers_flags_work(check, is_in_config):
    line = "-c 300 -t 1 -np 2 --kv Q8_0 --temp 0.5 --top-k 5 --seed -1 --n-predict -1 --adapt-swaps 0 --jinja"
    flags = line.split()
    status, said = check(config={"args": flags}) if is_in_config else check(*flags)
    assert status == 0
    assert "context 300, int8 KV, 2 at once" in said
    for line in ["pool_workers = 1", "sampling.temperature = 0.5", "sampling.top_k = 5", "adapt_swaps = 0"]:
        assert f"{line} (" in said


@pytest.mark.parametrize(
    "content, says",
    [
        (b"", "is no chat template"),
        (b'{\n "chat_template": "{{ messages }}"}', "is no chat template"),
        (b"{{ messages }}\n{% if %}", "does not compile: line 2"),
        ("{{ messages }} \xe9".encode("cp1252"), "Save it as UTF-8"),
        ("{{ messages }} \xe9".encode("utf-16"), "It will load"),
    ],
    ids=["empty", "JSON", "broken", "cp1252", "UTF-16"],
)
def test_a_template_file_works_or_its_fault_is_named(check, tmp_path, content, says):
    (tmp_path / "t.jinja").write_bytes(content)
    assert says in check(config={"chat_template_file": "t.jinja"})[1]


def test_a_bom_crlf_a_tilde_and_relative_paths_make_no_difference(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if IS_WINDOWS else "HOME", str(tmp_path))

    def paths(config):
        text = json.dumps(config, indent=2).replace("\n", "\r\n")
        values = read_config(written(tmp_path, text.encode("utf-8-sig"))).values
        return [values[name].value for name in ("model", "mtp")]

    expected = [str(tmp_path / "a/é.gguf"), str(tmp_path / "a/mtp")]
    assert paths({"args": ["--native", "a/é.gguf", "--mtp", "~/a/mtp"]}) == expected
    assert paths({"args": ["--native", "é.gguf", "--mtp=mtp"], "cwd": "~/a"}) == expected
    assert paths({"model": "owner/repo:Q2_0", "mtp": "off"}) == ["owner/repo:Q2_0", "off"]


def values_in(folder, config):
    return {name: given.value for name, given in read_config(written(folder, config)).values.items()}


def test_the_conversation_folder_starts_at_the_configs_folder(tmp_path):
    assert values_in(tmp_path, {"slot_save_path": "chats"}) == {"conversation_dir": str(tmp_path / "chats")}


@pytest.mark.parametrize("twenty", [20, 20.0, "20", "20.0"])
def test_a_whole_number_may_have_a_point_or_quotes(tmp_path, twenty):
    config = {"port": twenty, "args": ["--max-context", twenty], "sampling": {"top_k": twenty}}
    values = values_in(tmp_path, config)
    assert values == {"port": 20, "max_context": 20, "sampling.top_k": 20}
    assert {type(value) for value in values.values()} == {int}


def test_a_text_that_looks_like_a_number_stays_a_text(tmp_path):
    config = {"model_name": "3.0", "sampling": {"stop": "20"}}
    assert values_in(tmp_path, config) == {"model_name": "3.0", "sampling.stop": "20"}


def test_a_config_may_be_in_the_utf16_that_powershell_writes(tmp_path):
    assert values_in(tmp_path, '{"model_name": "Zoë"}'.encode("utf-16")) == {"model_name": "Zoë"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_from_notepad_may_name_the_model_by_this_systems_path(models, tmp_path, encoding):
    text = json.dumps({"model": str(models["granitemoe"])}, indent=4, ensure_ascii=False).replace("\n", "\r\n")
    assert values_in(tmp_path, text.encode(encoding)) == {"model": str(models["granitemoe"])}


def test_a_windows_path_is_told_its_name_under_wsl2(tmp_path):
    notes = read_config(written(tmp_path, {"model": r"D:\models\m.gguf"})).notes
    assert notes == (
        [] if IS_WINDOWS else ["model is a path for Windows. Under WSL2, write it as /mnt/d/models/m.gguf"]
    )


def test_check_prints_a_name_that_the_locale_cannot_encode(models, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    config = written(tmp_path, {"model_name": "Zoë"})
    result = strata("check", "-m", models["granitemoe"], "--device", "cpu", "--config", config)
    assert result.returncode == 0
    assert r"model_name = Zo\xeb" in result.stdout


@pytest.mark.parametrize(
    "arguments, config, says",
    [
        (["--max-contxt", 9], None, "'--max-contxt' is no flag of strata check. Did you mean --max-context?"),
        (["--kv", "int9"], None, "--kv must be int8 or fp16 or k8v4 or q4_0, not 'int9'. Did you mean int8?"),
        (["--kv", "q5_0"], None, "not 'q5_0'.\n"),
        (["-ctk", "q8_0"], None, "'-ctk' is no flag of strata check"),
        (["--temp", "hot"], None, "--temp must be a number from 0 to 1000, not 'hot'"),
        (["--chat-template-file", "none.jinja"], None, "none.jinja cannot be read"),
        (["--config", "~nobody-at-all/a.json"], None, "a.json cannot be read: No such file"),
        ([], {"args": ["--spec-minp", "1"]}, "Did you mean --spec-min-p?"),
        ([], {"args": ["--spec"]}, "--spec needs a value"),
        ([], {"args": "--spec 4"}, "args must be a list"),
        ([], {"samplng": {}}, "'samplng' is no key. Did you mean sampling?"),
        ([], {"temperature": 1}, 'temperature belongs in "sampling"'),
        ([], {"sampling": {"temprature": 1}}, "'sampling.temprature' is no key. Did you mean temperature?"),
        ([], {"sampling": {"top_p": 2}}, "sampling.top_p must be a number from 0 to 1, not 2"),
        ([], {"env": {"STRATA_SPEC": "four"}}, "STRATA_SPEC must be a whole number from 0 to 8, not 'four'"),
        ([], {"port": 70000}, "strata.json: port must be a whole number"),
        ([], b'{"env": {}, "env": {}}', "'env' is there twice"),
        ([], b'{"port": 1,\n}', "is not valid JSON"),
        ([], b'// mine\n{"port": 1}', "JSON has no comments"),
        ([], rb'{"model": "C:\models\m.gguf"}', "each backslash is written twice"),
        ([], rb'{"model": "C:\temp\new.gguf"}', "write each backslash of a path twice"),
        ([], rb'{"args": ["--mtp", "D:\files\big.gguf"]}', "write each backslash of a path twice"),
        ([], b"\r\n", "the file is empty"),
        ([], '{"model_name": "Zoë"}'.encode("cp1252"), "Save it as UTF-8"),
        ([], {"parallel": 2.5}, "parallel must be a whole number"),
        ([], {"sampling": {"top_k": "many"}}, "sampling.top_k must be a whole number"),
        ([], b"[]", "a config is a JSON object"),
        (["--api-key", f"{SECRET} "], None, "whitespace"),
        (["--apikey", SECRET], None, "Did you mean --api-key?"),
        ([f"--apikey={SECRET}"], None, "Did you mean --api-key?"),
        (["--api-key", "a", SECRET], None, "a value without a flag"),
        ([], {"args": ["--api-key", "a", SECRET]}, "a value without a flag, after --api-key"),
        ([], {"api_key": [SECRET]}, "api_key must be"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(check, arguments, config, says):
    status, said = check(*arguments, config=config)
    assert status == 1
    assert said.count("\n") == 1
    assert says in said
    assert SECRET not in said


def test_a_misspelled_variable_or_keyword_gets_the_nearest(check, monkeypatch):
    monkeypatch.setenv("STRATA_PCIE_FRACT", "1")
    assert "'STRATA_PCIE_FRACT' is no variable of Strata, and is unused. Did you mean STRATA_PCIE_FRAC?" in check()[1]
    with pytest.raises(SetupError, match="Did you mean parallel"):
        read_keywords("m", {"paralel": 2})


def test_check_hides_the_key_and_joins_lists(check):
    status, said = check("--api-key", SECRET, "--allow-host", "a", "--allow-host=b,c", config={"api_key": SECRET * 2})
    assert status == 0
    assert SECRET not in said
    assert "api_key = (hidden) (flag --api-key)" in said
    assert "allow_host = a,b,c (flag" in said


@pytest.mark.slow
def test_models_takes_the_settings_of_a_start(check):
    status, said = check("--vram", 12, config={"args": ["--kv", "q4_0"]}, command="models")
    assert status == 0
    assert "within --vram 12" in said
    assert "q4_0 KV" in said


def test_fewer_drafts_apply_live_and_more_than_at_the_start_wait(tmp_path):
    started = Configuration.load(Layer(), written(tmp_path, {"spec": 3}))

    fewer = started.edited(read_config(written(tmp_path, {"spec": 0})))
    assert fewer.settings.spec == 0
    assert fewer.changes_from(started) == ["now spec = 0 (config spec)"]

    more = started.edited(read_config(written(tmp_path, {"spec": 4})))
    assert more.settings.spec == 3
    assert more.changes_from(started) == ["restart pending for spec = 4 (config spec)"]


def test_the_docs_name_every_setting_and_all_that_is_unused():
    own = (DOCS / "settings.md").read_text()
    theirs = (DOCS / "upstream.md").read_text()
    assert [name for name in (*FIELDS, *sampling_options.HELP) if not re.search(f"`{flag(name)}[ `]", own)] == []
    assert [name for name in {*upstream.UNUSED, *upstream.RENAMED} if f"`{name}`" not in theirs] == []


_WORDS = st.sampled_from(["auto", "off", "on", "", "0", "1", "4", "0.5", "nan", "-1", "auto:8", "fp16", "~x/y", "a\nb"])
_SCALARS = _WORDS | st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=6)
_VALUES = _SCALARS | st.lists(_SCALARS, max_size=2) | st.dictionaries(_WORDS, _SCALARS, max_size=1)


def _entries(names):
    return st.dictionaries(st.sampled_from(list(names)) | st.text(max_size=4), _VALUES, max_size=2)


_ARGS = st.lists(st.tuples(st.sampled_from(list(FLAGS)), _SCALARS), max_size=2).map(lambda pairs: sum(pairs, ()))
_BLOCKS = {"args": _ARGS, "env": _entries(VARIABLES), "sampling": _entries(SAMPLING_KEYS)}
_CONFIGS = st.builds(
    dict.__or__, _entries([*KEYS, *_BLOCKS, "cwd"]), st.fixed_dictionaries({}, optional=_BLOCKS)
) | st.binary(max_size=12)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(config=_CONFIGS)
def test_any_config_is_refused_in_one_line_or_gives_valid_settings(tmp_path_factory, config):
    path = written(tmp_path_factory.getbasetemp(), config)
    started = Configuration.load(Layer())
    try:
        loaded = Configuration.load(Layer(), path)
    except SetupError as error:
        assert str(error).startswith(str(path))
        assert str(error).isprintable()
        return
    assert loaded.settings
    assert loaded.service
    assert Sampling().with_options(loaded.defaults.sampling)
    assert json.loads(json.dumps(loaded.report(), allow_nan=False))["restart_pending"] == {}
    edited = started.edited(read_config(path))
    assert all(line.isprintable() for line in edited.changes_from(started))
    for name in FIELDS:  # an edit either is in force or says that it is not
        assert (edited.values | edited.pending)[name].value == loaded.values[name].value
