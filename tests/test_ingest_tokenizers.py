"""Ids equal those of `tokenizers` 0.23, for real tokenizers fetched by name."""

import json
import random
import sysconfig
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from shardmill import Dataset
from support import shardmill_json

END_TOKENS = {
    "openai-community/gpt2": "<|endoftext|>",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "<|im_end|>",
    "google-t5/t5-small": "</s>",
    "google-bert/bert-base-uncased": "[SEP]",
    "FacebookAI/xlm-roberta-base": "</s>",
}
WORDS = [
    *["the", "Mill", "'s", "'LL", "2024", "3.5", "½", "é", "e\u0301", "İ", "ß", "ﬁ", "привет"],
    *["हिन्दी", "漢字", "かな", "한글", "مرحبا", "🙂", "👩\u200d🔬"],
    *["▁", "Ġ", "##", "...", "=" * 70, "a" * 120],
    *[" ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\u200b", "\ufeff", "\ufffd"],
    *["\0", "\x04", "\x1c", "\x7f", "\x85", "\U0010ffff"],
]


def samples():
    rng = random.Random(0)
    sources = sorted(Path(sysconfig.get_path("stdlib"), "json").glob("*.py"))
    yield from (path.read_text(encoding="utf-8") for path in sources)
    yield from ("".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(4000))
    yield "".join(rng.choices(WORDS, k=20_000)) + "\U000323b0"


@pytest.mark.parametrize("name", END_TOKENS)
def test_ids_are_the_references_and_text_is_never_a_special_token(name, tmp_path):
    reference = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    reference.no_truncation()
    end, texts = reference.token_to_id(END_TOKENS[name]), list(samples())
    added = reference.get_added_tokens_decoder()
    spelled = " a".join(token.content for token in added.values() if token.special)
    lines = (json.dumps({"text": text}) for text in [*texts, spelled])
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    flags = ["--tokenizer", name, "--out", tmp_path / "out"]
    [summary] = shardmill_json("ingest", tmp_path / "in.jsonl", *flags)

    *found, harmless = (ids.tolist() for ids in Dataset(tmp_path / "out"))
    encoded = reference.encode_batch_fast(texts, add_special_tokens=False)
    expected = [
        (text, [*one.ids, end]) for text, one in zip(texts, encoded, strict=True) if one.ids
    ]
    for ids, (text, wanted) in zip(found, expected, strict=True):
        assert ids == wanted, ascii(text[:200])
    # T5 has no piece for "<".
    unknown = {reference.token_to_id("<unk>")} if "t5" in name else set()
    assert not (set(harmless[:-1]) - unknown) & set(added)
    assert summary["engine"].startswith("tokenizers 1.0")
    assert summary["slow_documents"] < len(texts) / 4


def bytes_after(normalizer):
    """Its ids show what the normalizer made of a text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def pieces_of(pre_tokenizer):
    """Its ids show where a text was split."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "1": 2, ".": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# One for each table of Unicode that the engines hold.
TABLES = {
    "compositions": bytes_after(normalizers.NFKC()),
    "decompositions": bytes_after(
        normalizers.Sequence([normalizers.NFD(), normalizers.Lowercase()])
    ),
    "letters": pieces_of(pre_tokenizers.Split(Regex(GPT2_WORDS), "isolated")),
    "marks": pieces_of(pre_tokenizers.Whitespace()),
    "punctuation": pieces_of(pre_tokenizers.BertPreTokenizer()),
}


@pytest.mark.parametrize("table", TABLES)
def test_ids_are_the_references_for_code_points_of_every_age(table, tmp_path):
    # Unassigned ones too, but few of the CJK ideographs, which are all alike.
    points = [*range(0x3400), *range(0xA000, 0xAC00), *range(0xF900, 0x20000)]
    points += range(0x20000, 0x34000, 7)
    texts = [f"a{c}1{c}.{c}\u0334\u0345{c}{c}" for c in map(chr, points)]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    TABLES[table].save(str(tmp_path / "tokenizer.json"))
    flags = ["--tokenizer", tmp_path, "--eos", "none", "--out", tmp_path / "out"]
    [summary] = shardmill_json("ingest", tmp_path / "in.jsonl", *flags)
    found = zip(
        points, Dataset(tmp_path / "out"), TABLES[table].encode_batch_fast(texts), strict=True
    )
    assert [f"U+{point:X}" for point, ids, wanted in found if ids.tolist() != wanted.ids] == []
    assert summary["slow_documents"] < len(texts) / 3
