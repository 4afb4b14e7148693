"""Files that releases have stored. A failure here means that users' files would not open."""

import json
import shutil
from pathlib import Path

import pytest
import xxhash

import golden_files
import shardmill
from support import shardmill as command

SETS = sorted((Path(__file__).parent / "golden").iterdir())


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


@pytest.mark.parametrize(
    ("pattern", "arguments"),
    [
        ("text/log/*", "data info text"),
        ("run/checkpoints/log/*", "ckpt ls run/checkpoints"),
        ("run/ledger/*/job.json", "status run"),
        ("run/ledger/*/*.steps.json", "report run"),
        ("run/ledger/*/*.ranks.json", "blame run --step 25"),
    ],
)
def test_a_file_of_a_later_version_asks_for_an_upgrade(golden, pattern, arguments):
    for file in golden.glob(pattern):
        head, body = file.read_text().split(',"body":', 1)
        checksum = xxhash.xxh3_128_intdigest(body.rstrip()[:-1].encode()) ^ 99
        head = json.loads(head + "}") | {"version": 99, "xxh3": f"{checksum:032x}"}
        file.write_text(f'{json.dumps(head)[:-1]},"body":{body}')
    assert "upgrade Shardmill" in command(*arguments.split(), status=1).stderr
