"""Writes the seeds that are tokenizers: two tiny SentencePiece models, and a tiktoken file."""

import base64
import os
import pathlib
import tempfile

import sentencepiece

os.chdir(pathlib.Path(__file__).parent)
with tempfile.TemporaryDirectory() as folder:
    rules = pathlib.Path(folder, "rules.tsv")
    rules.write_text("FB01\t66 69\n65 301\tE9\n")
    for kind in ["bpe", "unigram"]:
        with open(f"{kind}.model", "wb") as model:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(["the mill grinds", "the fine grain", "the miller"]),
                model_writer=model,
                model_type=kind,
                vocab_size=24,
                hard_vocab_limit=False,
                user_defined_symbols=["<x>"],
                normalization_rule_tsv=str(rules),
                minloglevel=2,
            )

tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"ll"]
lines = (b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
pathlib.Path("bytes.tiktoken").write_bytes(b"".join(lines))
