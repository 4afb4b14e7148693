"""Other libraries' tokenizers, as files and as objects, give those libraries' ids."""

import base64
import importlib
import io
import json
import random
import shutil
import sys
import sysconfig
import types
from importlib import metadata
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext import openai_public
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from shardmill import Dataset, InvalidError, NotFoundError, ingest
from support.commands import shardmill
from support.ingest import byte_tokenizer
from support.sweeps import sliced

MISTRAL = Path(metadata.distribution("mistral-common").locate_file("mistral_common/data"))
WORDS = [
    *["the", "Mill", "'s", "'LL", "2024", "3.5", "½", "²", "é", "e\u0301", "İ", "ß", "ﬁ", "привет"],
    *[
        "हिन्दी",
        "漢字",
        "かな",
        "ﾊﾟ",
        "\u1112\u1161\u11ab",
        "مرحبا",
        "🙂",
        "👩\u200d🔬",
        "▁",
        "Ġ",
        "/",
    ],
    *[
        "...",
        "." * 7,
        "=" * 70,
        "a" * 41,
        " " * 15,
        " " * 33,
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
    ],
    *["\xa0", "\u3000", "\u200b", "\ufeff", "\0", "\x1c", "\x85", "\U0010ffff", "<s>", "</s>"],
    *["<unk>", "[INST]", "[REF]", "<sep>", "<0x41>", "<|endoftext|>", "<|begin_of_text|>"],
]
CODE = [
    path.read_text(encoding="utf-8")
    for path in sorted(Path(sysconfig.get_path("stdlib"), "json").glob("*.py"))
]
rng = random.Random(0)
SHORT = ["".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(600)]
TEXTS = [*CODE, *SHORT, "".join(SHORT + CODE)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")


def check_ids(tokenizer, encode, *, start=(), end=(), out="out", texts=TEXTS, **options):
    ingest(documents=texts, tokenizer=tokenizer, out=out, **options)
    dataset = Dataset(out)
    expected = [(text, ids) for text in texts if (ids := encode(text))]
    for found, (text, ids) in zip(dataset, expected, strict=True):
        assert found.tolist() == [*start, *ids, *end], ascii(text[:200])
    return dataset


def check_stored(dataset, encode, out="out"):
    """What an exported model would carry gives the same ids in `tokenizers`, and they decode."""
    [file] = Path(out).glob("data/*/tokenizer/tokenizer.json")
    stored = Tokenizer.from_file(str(file))
    for text in [*CODE, *(text for text in SHORT if not set(text) & set("<[▁"))]:
        assert stored.encode(text, add_special_tokens=False).ids == encode(text), ascii(text[:200])
        assert dataset.decode(encode(text)) == text
    return stored


def save_ranks(ranks, file):
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    Path(file).write_bytes(b"".join(lines))


@pytest.fixture(scope="module")
def trained():
    """A small BPE model of bytes, as `tokenizers` has it and as tiktoken's ranks."""
    own = ByteLevelBPETokenizer()
    own.train_from_iterator(TEXTS[:-1], vocab_size=1500, special_tokens=["<|endoftext|>"])
    printed = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = [byte for byte in range(256) if byte not in printed]
    bytes_of = {chr(byte): byte for byte in printed} | {
        chr(256 + n): b for n, b in enumerate(others)
    }
    ids = sorted(own.get_vocab().items(), key=lambda entry: entry[1])[1:]
    return own, {bytes(map(bytes_of.get, token)): id - 1 for token, id in ids}


@pytest.mark.slow
@pytest.mark.parametrize("name", sliced(["llama3", "llama4"], ["llama3"]))
def test_llamas_files_need_no_options(name):
    module = importlib.import_module(f"llama_models.{name}.tokenizer")
    own = module.Tokenizer.get_instance()
    encode = own.model.encode_ordinary
    dataset = check_ids(Path(module.__file__).parent, encode, start=[own.bos_id], end=[own.eos_id])
    stored = check_stored(dataset, encode)
    assert dataset.vocab_size == own.n_words and stored.encode("").ids == [own.bos_id]
    for token, id in own.special_tokens.items():
        assert "reserved" in token or stored.token_to_id(token) == id


@pytest.mark.download
def test_gpt2_as_its_pair_of_files_and_as_tiktokens():
    Path("pair").mkdir()
    for file in ["merges.txt", "vocab.json"]:
        shutil.copy(hf_hub_download("openai-community/gpt2", file), "pair")
    ranks = data_gym_to_mergeable_bpe_ranks("pair/merges.txt", "pair/vocab.json")
    pattern = openai_public.r50k_pat_str
    own = tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    save_ranks(ranks, "r50k_base.tiktoken")
    for out, tokenizer in [("a", "pair"), ("b", "r50k_base.tiktoken")]:
        check_ids(tokenizer, own.encode_ordinary, end=[50256], out=out)


def openai_pattern(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    return getattr(openai_public, name)()["pat_str"]


@pytest.mark.parametrize(
    "pattern", ["r50k_base", "cl100k_base", "o200k_base", r"^\s|\w+|\d{1,2}+|[^\w\t]$|[^\t]"]
)
def test_a_tiktoken_file_with_its_pattern_and_special_tokens(pattern, trained, monkeypatch):
    regex = openai_pattern(pattern, monkeypatch) if pattern.endswith("_base") else pattern
    ranks, end = trained[1], len(trained[1]) + 3
    special = {"<|endoftext|>": end, "<sep>": end - 2}
    own = tiktoken.Encoding("own", pat_str=regex, mergeable_ranks=ranks, special_tokens=special)
    save_ranks(ranks, "own.tiktoken")
    options = {"split_pattern": pattern, "special_tokens": special}
    dataset = check_ids("own.tiktoken", own.encode_ordinary, end=[end], **options)
    if pattern.endswith("_base"):
        check_stored(dataset, own.encode_ordinary)
    parse = {"parse_special_tokens": True, "end": [end], "out": "object", "texts": SHORT}
    check_ids(own, lambda text: own.encode(text, allowed_special="all"), **parse)


class Placeholders(types.ModuleType):
    def __getattr__(self, name):
        if not name[0].isupper():
            raise AttributeError(name)
        return type(name, (dict,), {"none": dict})


@pytest.mark.slow
def test_tekken(monkeypatch):
    # mistral-common is installed without the dependencies of its requests, images and sounds.
    unneeded = [
        f"tokens.tokenizers.{name}" for name in ["audio", "image", "model_settings_builder"]
    ]
    unneeded += [
        f"protocol.{name}.request" for name in ["fim", "instruct", "speech", "transcription"]
    ]
    unneeded += [f"protocol.instruct.{name}" for name in ["chunk", "messages", "tool_calls"]]
    for name in unneeded:
        monkeypatch.setitem(sys.modules, f"mistral_common.{name}", Placeholders(name))
    file = MISTRAL / "tekken_240718.json"
    tekken = importlib.import_module("mistral_common.tokens.tokenizers.tekken")
    own = tekken.Tekkenizer.from_file(file)

    def encode(text):
        return own.encode(text, bos=False, eos=False)

    dataset = check_ids(file, encode, start=[own.bos_id], end=[own.eos_id])
    stored = check_stored(dataset, encode)
    assert dataset.vocab_size == own.n_words
    assert [stored.id_to_token(id) for id in range(1000)] == own.vocab()[:1000]
    check_ids(own, encode, start=[1], end=[2], out="object", texts=SHORT[:5])


@pytest.mark.parametrize(
    "name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"]
)
def test_mistrals_sentencepiece_models(name):
    own = sentencepiece.SentencePieceProcessor(str(MISTRAL / name))
    dataset = check_ids(MISTRAL / name, own.encode, start=[1], end=[2])
    assert check_stored(dataset, own.encode).encode("").ids == [1]


@pytest.mark.download
def test_t5s_sentencepiece_model():
    Path("t5").mkdir()
    for file in ["spiece.model", "tokenizer_config.json"]:
        shutil.copy(hf_hub_download("google-t5/t5-small", file), "t5")
    own = sentencepiece.SentencePieceProcessor("t5/spiece.model")
    dataset = check_ids("t5", own.encode, end=[1])
    assert dataset.decode([*own.encode("The mill"), 32099]) == "The mill<extra_id_0>"


def train_pieces(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("".join(CODE[:3]).splitlines() + SHORT[:50]),
        model_writer=model,
        **{"vocab_size": 600, "minloglevel": 2, "num_threads": 1} | settings,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"byte_fallback": True, "user_defined_symbols": ["<sep>", "ﬁ", "▁▁", "\n"]},
        {"normalization_rule_name": "nfkc_cf", "remove_extra_whitespaces": False},
        {"normalization_rule_name": "identity", "add_dummy_prefix": False},
        {"treat_whitespace_as_suffix": True, "control_symbols": ["[INST]"]},
        {"split_by_whitespace": False},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_each_setting_of_sentencepiece(model_type, settings):
    own = train_pieces(model_type=model_type, **settings)
    dataset = check_ids(own, own.encode, start=[1], end=[2])
    assert dataset.decode(own.encode("return the value")) == "return the value"


def test_pieces_that_are_unused_or_share_a_score():
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(train_pieces(model_type="bpe").serialized_model_proto())
    for piece in model.pieces[3:400:7]:
        piece.type = piece.UNUSED
    for piece in model.pieces[200:]:
        piece.score = -200
    own = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    check_ids(own, own.encode, start=[1], end=[2])


def test_a_sentencepiece_folder_has_conversations_and_runs_in_a_job_array():
    own = train_pieces(model_type="bpe", user_defined_symbols=["<end>"], byte_fallback=True)
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    declared = {"3": {"content": "<end>", "special": True, "normalized": False}}
    config = {"chat_template": template, "added_tokens_decoder": declared}
    Path("model").mkdir()
    Path("model/tokenizer.model").write_bytes(own.serialized_model_proto())
    Path("model/tokenizer_config.json").write_text(json.dumps(config))
    messages = [{"role": "user", "content": "a <end>"}, {"role": "assistant", "content": "b"}]
    Path("in.jsonl").write_text(f"{json.dumps({'messages': messages})}\n" * 20)
    command = ["ingest", "in.jsonl", "--tokenizer", "model", "--out", "out", "--task-bytes", 900]
    for step in [["--task", "0/2"], ["--task", "1/2"], ["--finish"]]:
        shardmill(*command, "--messages-field", "messages", *step)
    ids = Dataset("out")[19].tolist()
    assert ids.count(3) == 2 and ids[-len(own.encode("b")) - 1 :] == [*own.encode("b"), 3]


@pytest.mark.parametrize("given", ["pair", "pair/own-vocab.json", "pair/own-merges.txt", "object"])
def test_a_vocabulary_with_its_merges(given, trained):
    own = trained[0]
    Path("pair").mkdir()
    own.save_model("pair", "own")
    for file in ["vocab.json", "merges.txt"]:
        saved = Path(f"pair/own-{file}").read_bytes().replace(b"\n", b"\r\n")
        Path("pair", file).write_bytes(b"\xef\xbb\xbf" + saved + b"\r\n")
    tokenizer = own if given == "object" else given
    check_ids(tokenizer, lambda text: own.encode(text).ids, end=[0], parse_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "RobertaTokenizer"])
def test_a_vocabulary_follows_its_class_and_an_object_its_changes(name):
    import transformers

    own = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if "Rob" in name else ["<|endoftext|>"]
    own.train_from_iterator(TEXTS[:-1], vocab_size=1000, special_tokens=special)
    Path("pair").mkdir()
    own.save_model("pair")
    Path("pair/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    reference = getattr(transformers, name).from_pretrained("pair")
    framing = {"start": [0] if "Rob" in name else [], "end": [reference.eos_token_id]}

    def encode(text):
        return reference.encode(text, add_special_tokens=False)

    check_ids("pair", encode, parse_special_tokens=True, **framing)
    [stored] = Path("out").glob("data/*/tokenizer")
    assert transformers.AutoTokenizer.from_pretrained(stored)(CODE) == reference(CODE)
    reference.add_tokens(["Mill"])
    check_ids(reference, encode, out="object", parse_special_tokens=True, **framing)
    assert "tokenizer_files" not in shardmill("data", "info", "object", "--json").stdout


def test_what_a_file_lacks_is_named(trained):
    own, ranks = trained
    save_ranks(ranks, "own.tiktoken")
    save_ranks(dict(list(ranks.items())[1:]), "holed.tiktoken")
    Path("torn.tiktoken").write_bytes(Path("own.tiktoken").read_bytes() + b"AA")
    Path("cut.model").write_bytes((MISTRAL / "tokenizer.model.v1").read_bytes()[:9000])
    Path("words.model").write_bytes(train_pieces(model_type="char").serialized_model_proto())
    Path("pointer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("tekken.json").write_text('{"vocab": [], "config": {}}')
    byte_tokenizer().save("tokenizer.json")
    for name in ["alone", "cut", "later", "empty"]:
        Path(name).mkdir()
    for name in ["alone", "cut", "later"]:
        own.save_model(name)
    Path("alone/merges.txt").unlink()
    Path("cut/merges.txt").write_text("#version: 0.2\n")
    Path("later/tokenizer_config.json").write_text('{"tokenizer_class": "NewTokenizer"}')
    gpt2 = {"split_pattern": "gpt2"}
    for tokenizer, options, message in [
        ("own.tiktoken", {}, "no split pattern.*split_pattern.*cl100k_base.*special_tokens"),
        ("own.tiktoken", gpt2, "names no end token"),
        ("own.tiktoken", {"split_pattern": "cl100k"}, "none of gpt2"),
        ("own.tiktoken", {"split_pattern": r"\b."}, "word boundary"),
        ("own.tiktoken", gpt2 | {"special_tokens": {"<a>": 5}}, "another token has the id"),
        ("own.tiktoken", gpt2 | {"special_tokens": {"<a>": 1 << 31}}, "have no token"),
        ("own.tiktoken", gpt2 | {"special_tokens": ["<a>"]}, "not TOKEN=ID"),
        ("holed.tiktoken", gpt2, "no token for the byte"),
        ("torn.tiktoken", gpt2, f"line {len(ranks) + 1} is not"),
        ("cut.model", {}, "cut short"),
        ("words.model", {}, "not BPE or Unigram"),
        ("pointer.model", {}, "git lfs pull"),
        ("tekken.json", {}, "missing field `pattern`"),
        ("tokenizer.json", gpt2, "only for a tiktoken file"),
        ("alone", {}, "put its merges.txt beside it"),
        ("cut", {}, "merges.txt is cut short"),
        ("later", {}, "do not say how it splits.*split_pattern"),
        (object(), {}, "cannot be used as the tokenizer"),
    ]:
        with pytest.raises(InvalidError, match=message):
            ingest(documents=["a"], tokenizer=tokenizer, out="out", **options)
    with pytest.raises(NotFoundError, match=r"none of tokenizer\.json, tekken\.json"):
        ingest(documents=["a"], tokenizer="empty", out="out")
    assert not Path("out/log").exists()
