"""Common Crawl's WET files, and its other two kinds."""

import gzip
from pathlib import Path

import pytest

from shardmill import Dataset, InvalidError, ingest
from support.crawl import warc_record
from support.ingest import save_byte_tokenizer, texts


def page(number, text, languages):
    return warc_record(
        "conversion",
        text,
        f"WARC-Target-URI: https://site{number}.example/a?b=c:d",
        f"WARC-Date: 2024-02-2{number}T04:40:56Z",
        f"WARC-Record-ID: <urn:uuid:{number}>",
        f"WARC-Refers-To: <urn:uuid:page-{number}>",
        *([f"WARC-Identified-Content-Language: {languages}"] if languages else []),
        "Content-Type: text/plain",
    )


TEXTS = [
    "The mill\ngrinds.\n",
    "磨坊\n磨面",
    "Of archives:\r\n\r\nWARC/1.0\r\nContent-Length: 1\r\n\r\n",
]
INFO = warc_record(
    "warcinfo", "isPartOf: CC-MAIN-2024-10\r\n" * 8, "Content-Type: application/warc-fields"
)
RECORDS = [INFO, *map(page, [1, 2, 3], TEXTS, ["eng", "zho,eng", None])]
WET = b"".join(RECORDS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer("tokenizer")


def ingested(name, data, out="out", **options):
    Path(name).write_bytes(data)
    ingest(name, "tokenizer", out, **options)
    return texts(out)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("CC-MAIN-00000.warc.wet.gz", b"".join(map(gzip.compress, RECORDS))),
        ("two crawls.wet", INFO + WET),
        ("saved.wet", b"\xef\xbb\xbf" + WET + b"\r\n"),
        ("trimmed.wet", WET[:-4]),
        ("conversions.warc", WET),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_record_is_a_document(name, data):
    assert ingested(name, data) == TEXTS
    assert Dataset("out").origin(1)[:3] == (name, 2, "<urn:uuid:2>")


def test_headers_are_fields():
    conditions = [
        'url == "https://site2.example/a?b=c:d"',
        "date == 2024-02-22T04:40:56Z",
        "language == zho",
        "languages.1 == eng",
        "warc-refers-to == *page-2*",
    ]
    for number, condition in enumerate(conditions):
        assert ingested("a.wet", WET, f"out{number}", filter=[condition]) == TEXTS[1:2]
    ingested("a.wet", WET, keep_field=["url", "languages"])
    kept = {"url": "https://site2.example/a?b=c:d", "languages": ["zho", "eng"]}
    assert Dataset("out").fields(1) == kept and Dataset("out").fields(2)["languages"] is None
    with pytest.raises(InvalidError, match=r'field "uri": .* may also have id, url, date'):
        ingested("a.wet", WET, "misspelled", keep_field=["uri"])
    assert ingested("a.wet", WET, "others", filter=["url != *site1*"]) == TEXTS[1:]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a.warc.gz",
            gzip.compress(INFO + warc_record("request", "GET /")),
            "WARC file of raw HTTP",
        ),
        (
            "a.warc.wat",
            INFO + warc_record("metadata", "{}"),
            "WAT file.*give the crawl's WET files",
        ),
        ("a.txt", WET, "starts like a WET or WARC file.*format"),
        ("a.wet", WET[:-10], "after item 2: it is cut short"),
        ("a.wet", WET[: len(INFO) + 30], "cut short"),
        ("a.wet.gz", gzip.compress(WET)[:-20], "cut short or damaged"),
        ("a.wet", WET.replace(b"\r\n", b"\n"), "Content-Length is wrong"),
        ("a.wet", WET.replace(b"Length: 17", b"Length: 99999999999999"), "cut short"),
        ("a.wet", WET.replace(b"Length: 17", b"Length: -1"), "no valid Content-Length"),
        ("a.wet", b"Some text", "no WET file"),
        ("a.wet", WET + page(4, b"\xff", None), "item 4: byte 1 .* not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_whole_wet_file_is_refused(name, data, message):
    with pytest.raises(InvalidError, match=f"{name}.*{message}"):
        ingested(name, data)
    assert not Path("out/log").exists()


def test_a_bad_or_oversized_page_can_be_skipped():
    data = page(4, b"\xff", None) + page(5, b"a" * ((64 << 20) + 1), None) + WET
    assert ingested("a.wet", data, on_error="skip", max_rejected=1) == TEXTS
    assert Dataset("out").origin(0).row == 3
