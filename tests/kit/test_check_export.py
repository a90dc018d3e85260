"""check-export on small checkpoints that the safetensors library wrote."""

import json
import os
import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file, save_model

from shm_tensor.cli import main

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY, BUFFER = "model.layers.0.q_proj.weight", "model.layers.0.rotary_emb.inv_freq"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def weights(*without):
    shapes = {EMBEDDING: (8, 4), BUFFER: (2,), QUERY: (4, 4), HEAD: (8, 4)}
    return {name: torch.ones(shape) for name, shape in shapes.items() if name not in without}


def single(folder, tensors, config=None):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def sharded(folder, tensors, indexed=None):
    folder.mkdir()
    places = {name: FIRST if name == EMBEDDING else SECOND for name in indexed or tensors}
    for file in (FIRST, SECOND):
        save_file(
            {n: t for n, t in tensors.items() if places.get(n, SECOND) == file}, folder / file
        )
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


@pytest.fixture
def source(tmp_path):
    return sharded(tmp_path / "source", weights())


@pytest.fixture
def export(tmp_path):
    return tmp_path / "my export"


@pytest.fixture
def check(capsys):
    def check(source, export):
        status = main(["check-export", str(source), str(export), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        return status, {(f["level"], f["kind"], f["name"]) for f in report["findings"]}

    return check


@pytest.fixture
def refusal(capsys):
    def refusal(source, export):
        assert main(["check-export", str(source), str(export)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


def test_a_folder_an_index_and_a_file_are_all_read(check, source, export):
    single(export, weights())
    assert check(source, export) == (0, set())
    assert check(export / "model.safetensors", source / INDEX) == (0, set())


def test_a_missing_weight_fails_and_the_text_names_it(source, export, capsys):
    assert main(["check-export", str(source), str(single(export, weights(QUERY)))]) == 1
    finding, verdict = capsys.readouterr().out.splitlines()
    assert finding == f"failure missing    {QUERY}: F32 [4, 4] in {SECOND} of the source"
    assert verdict.startswith("The export is not whole: 1 missing (4 tensors in the source, 3 in")


def test_a_reshaped_weight_fails(check, source, export):
    single(export, weights() | {QUERY: torch.ones(2, 8)})
    assert check(source, export) == (1, {("failure", "reshaped", QUERY)})


def test_differences_that_lose_no_weight_pass(check, source, export):
    changed = {QUERY: torch.ones(4, 4, dtype=torch.bfloat16), "scale": torch.ones(())}
    assert check(source, single(export, weights(BUFFER) | changed)) == (
        0,
        {("note", "derived", BUFFER), ("note", "dtype", QUERY), ("warning", "unexpected", "scale")},
    )


def test_a_causal_mask_is_derived_and_a_learned_bias_is_not(check, tmp_path, export):
    biases = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.1.attn.bias": torch.ones(4)}
    assert check(single(tmp_path / "gpt", weights() | biases), single(export, weights())) == (
        1,
        {("note", "derived", "h.0.attn.bias"), ("failure", "missing", "h.1.attn.bias")},
    )


TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
GPT2, LLAMA = {"model_type": "gpt2"}, {"model_type": "llama"}


@pytest.mark.parametrize(
    ("before", "after", "is_tied"),
    [
        (TIED, TIED, True),
        (GPT2, None, True),
        (LLAMA, LLAMA | TIED, True),
        (None, {"text_config": {"model_type": "gemma2"}}, True),
        (None, {"text_config": LLAMA} | TIED, True),
        (UNTIED, TIED, False),
        (TIED, UNTIED, False),
        (LLAMA, LLAMA, False),
        (LLAMA | TIED, LLAMA, False),
        (None, GPT2 | {"tie_word_embeddings": None}, False),
        (None, {"text_config": UNTIED}, False),
        (None, {"llm_config": UNTIED} | TIED, False),
        (None, {"thinker_config": {"text_config": UNTIED}}, False),
        (None, {"text_config": LLAMA, "vision_config": TIED}, False),
        (None, None, False),
    ],
)
def test_a_copy_of_the_embedding_is_spared_only_if_the_configs_tie_it(
    check, tmp_path, before, after, is_tied
):
    result = check(
        single(tmp_path / "a", weights(), before), single(tmp_path / "b", weights(HEAD), after)
    )
    tied, lost = (0, {("note", "tied", HEAD)}), (1, {("failure", "missing", HEAD)})
    assert result == (tied if is_tied else lost)


@pytest.mark.parametrize("config", [TIED, GPT2, LLAMA])
@pytest.mark.parametrize("lost", [HEAD, EMBEDDING])
def test_a_head_that_differs_in_its_last_value_is_never_tied(check, tmp_path, config, lost):
    tensors = {name: torch.ones(1 << 17, 3) for name in (HEAD, EMBEDDING)}
    tensors[HEAD][-1, -1] = 2
    source = single(tmp_path / "a", tensors, config)
    assert check(source, source) == (0, set())
    del tensors[lost]
    assert check(source, single(tmp_path / "b", tensors, config)) == (
        1,
        {("failure", "missing", lost)},
    )


def test_a_head_is_compared_across_shards(check, source, export):
    single(export, weights(HEAD), TIED)
    assert check(source, export)[0] == 0
    save_file({EMBEDDING: torch.zeros(8, 4)}, source / FIRST)
    assert check(source, export) == (1, {("failure", "missing", HEAD)})


@pytest.mark.parametrize(("before", "after"), [(TIED, UNTIED), (GPT2, UNTIED), (TIED, LLAMA)])
def test_a_config_that_unties_a_head_which_is_not_stored_fails(check, tmp_path, before, after):
    source = single(tmp_path / "a", weights(HEAD), before)
    assert check(source, single(tmp_path / "b", weights(HEAD), after)) == (
        1,
        {("failure", "config", "config.json")},
    )
    assert check(source, single(tmp_path / "c", weights(), after))[0] == 0


def test_a_model_that_never_had_a_head_passes(check, export):
    assert check(single(export, weights(HEAD), UNTIED), export) == (0, set())


def test_a_config_that_ties_a_head_of_its_own_fails(check, tmp_path):
    tensors = weights() | {HEAD: torch.zeros(8, 4)}
    result = check(single(tmp_path / "a", tensors, UNTIED), single(tmp_path / "b", tensors, TIED))
    assert result == (1, {("failure", "config", "config.json")})


@pytest.mark.parametrize(
    "names",
    [
        ["backbone.embeddings.weight", HEAD],
        ["model.tok_embeddings.weight", "output.weight"],
        ["unknown.weight", HEAD],
        ["unknown.weight", "other.weight"],
    ],
)
@pytest.mark.parametrize(("count", "before", "after"), [(2, UNTIED, TIED), (1, TIED, UNTIED)])
def test_a_changed_tie_fails_whatever_the_names(check, tmp_path, names, count, before, after):
    tensors = {name: torch.full((8, 4), n + 1.0) for n, name in enumerate(names[:count])}
    source = single(tmp_path / "a", tensors, before)
    assert check(source, single(tmp_path / "b", tensors, after))[0] == 1
    assert check(source, single(tmp_path / "c", tensors, before))[0] == 0


def test_quantised_weights_need_their_quantization_config(check, tmp_path):
    tensors = {QUERY: torch.ones(4, 4).to(torch.float8_e4m3fn), f"{QUERY}_scale": torch.ones(1)}
    source = single(tmp_path / "a", tensors, UNTIED | {"quantization_config": {"bits": 8}})
    result = check(source, single(tmp_path / "b", tensors, UNTIED))
    assert result == (1, {("failure", "config", "config.json")})


def test_a_renamed_embedding_is_not_taken_for_a_tie(check, tmp_path):
    renamed = weights(HEAD, EMBEDDING) | {"model.word_embeddings.weight": torch.ones(8, 4)}
    source = single(tmp_path / "a", weights(HEAD), TIED)
    status, findings = check(source, single(tmp_path / "b", renamed, TIED))
    assert status == 1 and ("failure", "missing", EMBEDDING) in findings


@pytest.mark.parametrize(("value", "config"), [(2.0, None), (1.0, UNTIED)])
def test_a_recorded_tie_does_not_excuse_a_lost_head(check, tmp_path, export, value, config):
    source = single(tmp_path / "a", weights() | {HEAD: torch.full((8, 4), value)})
    single(export, {}, config)
    save_file(weights(HEAD), export / "model.safetensors", {HEAD: EMBEDDING})
    assert check(source, export) == (1, {("failure", "missing", HEAD)})


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (torch.float32, torch.bool, 1),
        (torch.bfloat16, torch.bool, 1),
        (torch.bfloat16, torch.int16, 1),
        (torch.float16, torch.uint8, 1),
        (torch.float32, torch.complex64, 1),
        (torch.int64, torch.bfloat16, 1),
        (torch.float32, torch.float8_e8m0fnu, 1),
        (torch.bfloat16, torch.float16, 0),
        (torch.int64, torch.uint8, 0),
    ],
    ids=str,
)
def test_only_a_buffer_may_become_another_kind_of_value(check, tmp_path, before, after, status):
    source, export = (
        single(tmp_path / name, {n: torch.ones(2, dtype=dtype) for n in (QUERY, BUFFER)})
        for name, dtype in (("a", before), ("b", after))
    )
    level = "failure" if status else "note"
    assert check(source, export) == (status, {(level, "dtype", QUERY), ("note", "dtype", BUFFER)})


def test_tied_weights_that_are_both_absent_fail(check, source, export):
    single(export, weights(HEAD, EMBEDDING), {"tie_word_embeddings": True})
    assert check(source, export) == (1, {("failure", "missing", n) for n in (HEAD, EMBEDDING)})


def test_a_tie_that_safetensors_recorded_is_noted(check, tmp_path):
    model = torch.nn.Sequential(*[torch.nn.Linear(2, 2, bias=False)] * 2)
    save_model(model, str(tmp_path / "tied.safetensors"))
    source = single(tmp_path / "a", {name: t.clone() for name, t in model.state_dict().items()})
    assert check(source, tmp_path / "tied.safetensors") == (0, {("note", "tied", "1.weight")})


def test_the_base_models_prefix_may_come_or_go_but_no_other(check, tmp_path):
    bare, full, wrapped = (
        single(tmp_path / f"{prefix}x", {f"{prefix}wpe.weight": torch.ones(2)})
        for prefix in ("", "transformer.", "module.")
    )
    assert check(bare, full) == check(full, bare) == (0, {("note", "prefix", "transformer.")})
    assert check(bare, wrapped)[0] == 1


def test_a_shard_that_was_held_back_for_a_buffer_fails_with_its_real_weights(check, source, export):
    (sharded(export, weights()) / SECOND).unlink()
    assert check(source, export) == (
        1,
        {("failure", "absent", SECOND), ("note", "derived", BUFFER), ("note", "dangling", BUFFER)}
        | {("failure", kind, name) for kind in ("missing", "dangling") for name in (QUERY, HEAD)},
    )


def test_an_export_with_no_tensors_on_disk_fails(check, source, export):
    export.mkdir()
    status, findings = check(source, export)
    assert status == 1
    assert {("failure", "empty", str(export)), ("failure", "missing", QUERY)} <= findings


def test_the_index_is_compared_with_the_shards(check, source, export):
    sharded(export, weights(), indexed=[*weights(QUERY), "ghost"])
    assert check(source, export) == (
        1,
        {("failure", "dangling", "ghost"), ("failure", "unindexed", QUERY)},
    )


def test_a_weight_that_the_index_lacks_fails_and_a_buffer_does_not(check, source, export):
    sharded(export, weights(), indexed=weights(QUERY, BUFFER))
    assert check(source, export) == (1, {("failure", "unindexed", QUERY)})


@pytest.mark.parametrize("rest", [{}, {"metadata": None}, {"metadata": []}])
def test_an_index_without_metadata_fails_only_in_the_export(check, source, export, rest):
    index = sharded(export, weights()) / INDEX
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"]} | rest))
    assert check(source, export) == (1, {("failure", "bad-index", INDEX)})
    assert check(export, source) == (0, set())


def test_only_three_notes_of_a_kind_are_printed(tmp_path, export, capsys):
    buffers = {f"{layer}.inv_freq": torch.ones(2) for layer in "abcde"}
    source = single(tmp_path / "a", weights() | buffers)
    assert main(["check-export", str(source), str(single(export, weights()))]) == 0
    *shown, rest, _verdict = capsys.readouterr().out.splitlines()
    assert len(shown) == 3 and rest == "note    derived    and 2 more, which --json lists"


def test_shards_without_their_index_fail(check, source, export):
    (sharded(export, weights()) / INDEX).unlink()
    assert check(source, export) == (1, {("failure", "no-index", INDEX)})


@pytest.mark.parametrize("kept", [0, 5, 20, -1])
def test_a_shard_cut_anywhere_is_called_truncated(check, source, export, kept):
    shard = sharded(export, weights()) / FIRST
    os.truncate(shard, kept % shard.stat().st_size)
    status, findings = check(source, export)
    assert status == 1
    assert {("failure", "truncated", FIRST), ("failure", "missing", EMBEDDING)} <= findings


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"version 1\noid sha256:0\n", "git lfs pull"), (b"PK\3\4" * 9, "is not safetensors")],
)
def test_a_file_of_another_kind_is_named(refusal, source, content, message):
    (source / FIRST).write_bytes(content)
    assert message in refusal(source, source)


def run_in_128_mib(*paths, prelude="", **variables):
    """Runs the command, which then prints the heavy packages that it has imported."""
    script = (
        f"import runpy, sys\n{prelude}\ntry: runpy.run_module('shm_tensor', run_name='__main__')\n"
        "finally: print(sys.modules.keys() & {'torch', 'safetensors', 'shm_tensor._C'})"
    )
    return subprocess.run(
        [sys.executable, "-c", script, "check-export", *paths],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (128 << 20, 128 << 20)),
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=30,
    )


def test_a_shard_is_neither_mapped_nor_loaded_and_torch_is_not_imported(tmp_path):
    size = 1 << 40  # Sparse, so it takes no room; reading it would outlast the test.
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    huge = tmp_path / "huge.safetensors"
    huge.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(huge, 8 + len(header) + size)
    result = run_in_128_mib(huge, huge)
    huge.unlink()
    assert result.returncode == 0 and result.stdout.endswith("compared.\nset()\n"), result.stderr


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        (INDEX, 1 << 40, "is over the limit of 100,000,000"),
        ("config.json", 1 << 40, "is over the limit of 100,000,000"),
        (INDEX, 99_000_000, "not enough memory"),
        (FIRST, 99_000_000, "not enough memory"),
    ],
)
def test_a_huge_index_or_header_gets_one_line(source, name, size, message):
    (source / name).write_bytes((size - 8).to_bytes(8, "little") if name == FIRST else b"{ ")
    os.truncate(source / name, size)
    result = run_in_128_mib(source, source)
    (source / name).unlink()
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and message in line


@pytest.mark.parametrize("name", [INDEX, FIRST])
@pytest.mark.parametrize(
    "make",
    [
        os.mkfifo,
        os.mkdir,
        lambda path: path.symlink_to("gone"),
        lambda path: path.symlink_to(path),
        lambda path: path.symlink_to("/dev/zero"),
        lambda path: path.touch(),
        lambda path: path.write_bytes(b"\4\0\0\0\0\0\0\0\x80\x81{}"),
    ],
    ids=["fifo", "folder", "dangling", "loop", "device", "empty", "not-utf-8"],
)
def test_something_else_in_a_files_place_gets_one_line(source, name, make):
    (source / name).unlink()
    make(source / name)
    result = run_in_128_mib(source, source)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and name in line


def test_a_file_that_may_not_be_read_gets_one_line(source):
    (source / FIRST).chmod(0)
    become_nobody = (
        "import os, locale, shutil, encodings.utf_8_sig\n"
        "runpy.run_module('shm_tensor.cli.check_export')\n"
        f"os.chdir({str(source)!r}); os.geteuid() or os.seteuid(65534)"
    )
    result = run_in_128_mib(".", ".", prelude=become_nobody)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"cannot read {FIRST}: Permission denied" in line


@pytest.mark.parametrize("name", ["two\nlines", "\ud800", "\x1b[2J", "\u6743\u91cd"])
def test_any_name_stays_on_its_line_in_any_locale(source, export, name):
    sharded(export, weights(), indexed=[*weights(), name])
    result = run_in_128_mib(source, export, PYTHONIOENCODING="ascii")
    finding, _verdict, _modules = result.stdout.splitlines()
    assert result.returncode == 1 and f"dangling   {ascii(name)[1:-1]}: " in finding
    assert len(run_in_128_mib(export, source).stderr.splitlines()) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_is_read(check, source, export, encoding):
    index = sharded(export, weights()) / INDEX
    index.write_text(index.read_text() + "\r\n", encoding=encoding)
    assert check(source, export) == (0, set())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"weight_map": {"a": 1}}', "weight_map"),
        ('{"weight_map": {"a": "%s"}}' % ("long" * 99), "File name too long"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_broken_index_gets_one_line(refusal, source, export, text, message):
    (sharded(export, weights()) / INDEX).write_text(text)
    assert message in refusal(source, export)


def test_a_wrong_path_or_a_damaged_source_gets_one_line(refusal, source, export):
    assert f"cannot read {export}: No such file" in refusal(source, export)
    (source / FIRST).unlink()
    assert "is not a whole checkpoint" in refusal(source, single(export, weights()))


def test_a_header_nested_too_deeply_for_python_is_refused(refusal, source):
    (source / FIRST).write_bytes((100_000).to_bytes(8, "little") + b"[" * 100_000)
    assert "is not safetensors" in refusal(source, source)


def test_a_home_folder_of_no_user_is_refused(refusal, source):
    assert "cannot read ~no-such-user/export: No such" in refusal(source, "~no-such-user/export")


def test_lost_shards_take_a_few_lines(tmp_path, capsys):
    names = [f"model.layers.{n}.{part}.weight" for n in range(300) for part in ("up", "down")]
    tensors = {name: torch.ones(1) for name in [EMBEDDING, *names]}
    source, export = (sharded(tmp_path / name, tensors) for name in ("source", "export"))
    (export / SECOND).unlink()
    assert main(["check-export", str(source), str(export)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 6 and SECOND in lines[0] and "600 missing" in lines[-1]
    assert sum("(and 299 like it)" in line for line in lines) == 4


def test_findings_that_differ_keep_their_own_lines(tmp_path, export, capsys):
    lost = {"l.2.fc1": torch.ones(2), "l.2.fc2": torch.ones(2), "l.3.fc2": torch.ones(3)}
    source = single(tmp_path / "a", weights() | lost)
    assert main(["check-export", str(source), str(single(export, weights()))]) == 1
    text = capsys.readouterr().out
    assert all(name in text for name in lost)
