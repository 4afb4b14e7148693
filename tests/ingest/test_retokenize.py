"""A dataset of a real tokenizer gives another one the text that it was made of, or is refused."""

import pytest

import shardmill
from support.real_tokenizers import folder_of

pytestmark = pytest.mark.download

TEXTS = [
    "The Mill's  wheel,\r\n\n\tturning . ",
    "def f(x):\n        return x ** 2\n",
    "漢字とかな、привет, हिन्दी 👩\u200d🔬 café ﬁ ½",
    "<s> </s> <|endoftext|> <|end_of_text|> stay text",
]


def make(folder, name):
    return shardmill.ingest(documents=TEXTS, tokenizer=folder_of(name), out=folder / name)


@pytest.mark.parametrize("name", ["gpt2", "llama3", "mistral", "mistral_legacy"])
def test_the_ids_are_those_of_the_text(tmp_path, name):
    again = shardmill.ingest(make(tmp_path, name)["dataset"], folder_of("pythia"), tmp_path / "out")
    assert again["content_hash"] == make(tmp_path, "pythia")["content_hash"]


@pytest.mark.parametrize(("name", "lost"), [("t5", "line breaks"), ("bert", "capital letters")])
def test_a_tokenizer_that_loses_text_is_named(tmp_path, name, lost):
    dataset = make(tmp_path, name)["dataset"]
    with pytest.raises(shardmill.InvalidError, match=f"{name}.* does not keep .*{lost}"):
        shardmill.ingest(dataset, folder_of("gpt2"), tmp_path / "out")
