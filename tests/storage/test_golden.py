"""Files that releases have stored. A failure here means that users' files would not open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
import xxhash

import shardmill
from shardmill._checkpoint.values import decode
from support import golden_files, spec_reader
from support.commands import shardmill as command
from support.commands import shardmill_json
from support.paths import ROOT

SETS = sorted((ROOT / "tests/golden").iterdir())


@pytest.fixture(params=SETS, ids=lambda path: path.name)
def golden(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "golden"))
    return Path()


def test_they_read_as_they_did_and_their_run_goes_on(golden):
    expected = json.loads((golden / "expected.json").read_text())
    assert golden_files.read() == expected
    with shardmill.Run("run", golden_files.empty_state(), steps=41) as run:
        assert [batch["input_ids"].tolist() for batch in run] == [expected["batches"][0][0]]
    assert command("status", "run").stdout.startswith("finished at step 41")


def test_each_kind_of_key_and_value_comes_back(golden):
    state, expected = {}, golden_files.kinds()
    shardmill.Checkpointer("kinds").load(state, prefix=["values", "keyed"])
    assert state["values"] == expected["values"]
    assert list(map(type, state["values"])) == list(map(type, expected["values"]))
    keyed = state["keyed"]
    assert np.array_equal(keyed["a/b%"], expected["keyed"]["a/b%"])
    assert (keyed["#"].item(), keyed[3][0].shape, keyed[3][1][0].tolist()) == (True, (0, 2), [0, 1])


def test_kept_fields_and_the_datasets_of_a_split_come_back():
    expected = [{f"meta.{k}": meta.get(k) for k in ("tags", "lang")} for meta in golden_files.KEPT]
    for name, fields in ("", expected), ("_none", expected[:1]), ("en", expected[1:]):
        folder = ROOT / "tests/golden/2/split" / name
        dataset = shardmill.Dataset(folder)
        assert [dataset.fields(number) for number in range(len(dataset))] == fields
        assert [ids for ids, _ in spec_reader.dataset(folder)[1]] == [d.tolist() for d in dataset]


def test_a_model_is_exported_from_its_attached_files(tmp_path):
    command("ckpt", "export", ROOT / "tests/golden/2/model", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (model.config.n_embd, model.lm_head.weight.unique().tolist()) == (2, [0.25])
    end = int(shardmill.Dataset(ROOT / "tests/golden/2/text")[0][-1])
    assert model.generation_config.eos_token_id == [model.config.eos_token_id, end]


def test_a_wide_jobs_checkpoint_is_read_from_all_its_folders():
    folder, state = ROOT / "tests/golden/2/prefixes", {}
    assert len(list(folder.glob("main/ranks-00128-*/*.pack"))) == 1
    shardmill.Checkpointer(folder).load(state)
    expected = {f"of {rank}": np.arange(rank, rank + 300) for rank in (0, 128)}
    np.testing.assert_equal({key: np.asarray(it) for key, it in state.items()}, expected)
    np.testing.assert_equal(spec_reader.checkpoint(folder)[0], expected)


def test_a_run_with_the_optional_fields_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/golden/2", tmp_path / "golden"))
    job = json.loads(Path("resumed/ledger/000002/job.json").read_text())["body"]
    assert job["inherited"] and job["base"]["origin"]

    run, state = golden_files.resumed_run(8, tmp_path / "local")
    with run:
        assert (run.step, run.best) == (6, [(2, 1.0)])
        assert state["optimizer"].state[state["model"][0].weight]["step"] == 6
        for _ in run:
            run.record(loss=1.05)
    # The best step and the pinned one outlast this job's pruning.
    assert shardmill.Checkpointer(run.checkpoints).steps() == [2, 3, 8]
    assert shardmill_json("report", "resumed")[0]["steps"] == 8


def test_the_specifications_are_enough_to_read_them(golden):
    for name in "text", "answers", "wide", "grown", "lz":
        _, documents = spec_reader.dataset(golden / name)
        assert [ids for ids, _ in documents] == [ids.tolist() for ids in shardmill.Dataset(name)]

    tensors, values, codecs = spec_reader.checkpoint(golden / "run/checkpoints")
    state = golden_files.empty_state()
    shardmill.Checkpointer("run/checkpoints").load(state)
    np.testing.assert_equal(tensors, {f"weights/{k}": v for k, v in state["weights"].items()})
    assert values == {"plain": state["plain"], "loader": state["loader"].state_dict()}

    tensors, values, more = spec_reader.checkpoint(golden / "kinds")
    assert np.array_equal(tensors["keyed/a%2Fb%25"], golden_files.kinds()["keyed"]["a/b%"])
    assert {"keyed/%23", "keyed/#3/[1]/(0)", "optimizer/state/0.weight/exp_avg"} < set(tensors)
    assert (values["own/@0"], values["optimizer/groups/0.bias"]["lr"]) == (5, 0.5)
    assert codecs | more == {0, 1, 2}


def rewrite(files, change=lambda body: body, version=1):
    """Seals documents again as a later release might, and then the logs that name them."""
    roots = {}

    def seal(file, change, version):
        document = json.loads(file.read_text())
        body = json.dumps(change(document["body"]))
        checksum = f"{xxhash.xxh3_128_intdigest(body.encode()) ^ version:032x}"
        head = json.dumps({"format": document["format"], "version": version, "xxh3": checksum})
        file.write_text(f'{head[:-1]},"body":{body}}}')

    def renamed(body):
        text = json.dumps(body)
        return json.loads(text, object_hook=lambda it: it | roots.get(it.get("hash"), {}))

    for file in files:
        before = xxhash.xxh3_128_hexdigest(file.read_bytes())
        seal(file, change, version)
        data = file.read_bytes()
        roots[before] = {"size": len(data), "hash": xxhash.xxh3_128_hexdigest(data)}
    assert roots
    for file in Path().glob("**/log/*"):
        seal(file, renamed, json.loads(file.read_text())["version"])


@pytest.mark.parametrize(
    ("pattern", "arguments"),
    [
        ("text/log/*", "data info text"),
        ("text/data/*/manifest.json", "data info text"),
        ("run/checkpoints/log/*", "ckpt ls run/checkpoints"),
        ("kinds/log/*.summary.json", "ckpt ls kinds"),
        ("kinds/main/*/checkpoint.json", "ckpt verify kinds"),
        ("run/ledger/*/job.json", "status run"),
        ("run/ledger/*/*.steps.json", "report run"),
        ("run/ledger/*/*.ranks.json", "blame run --step 25"),
    ],
)
def test_a_file_of_a_later_version_asks_for_an_upgrade(golden, pattern, arguments):
    rewrite(golden.glob(pattern), version=99)
    assert "upgrade Shardmill" in command(*arguments.split(), status=1).stderr


def test_a_checkpoint_of_a_later_version_causes_no_fallback(golden):
    rewrite(golden.glob("run/checkpoints/main/step-00000040-*/checkpoint.json"), version=2)
    with pytest.raises(shardmill.InvalidError, match="upgrade Shardmill"):
        shardmill.Checkpointer("run/checkpoints").load(golden_files.empty_state())


def test_a_value_of_a_later_kind_asks_for_an_upgrade():
    with pytest.raises(shardmill.InvalidError, match=r"of when is stored as '\$date'.*upgrade"):
        decode("when", '[{"$date":"2030-01-01"}]')


def test_fields_of_a_later_release_are_ignored(golden):
    # The keys of these objects are data, and not fields.
    maps = {"action", "files", "losses", "metadata", "pins", "runs", "sources"}

    def grown(value, name=None):
        if isinstance(value, list):
            return list(map(grown, value))
        if not isinstance(value, dict) or name == "metadata":
            return value
        more = {} if name in maps else {"later": [1]}
        return {key: grown(item, key) for key, item in value.items()} | more

    sealed = [file for file in golden.rglob("*.json") if '"xxh3"' in file.read_text()[:80]]
    rewrite(sealed, grown)
    assert golden_files.read() == json.loads((golden / "expected.json").read_text())
