import codecs
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from examples import demo
from examples.gpt.data import Corpus
from examples.gpt.text import read_text, standard_library
from examples.gpt.training import ON_CPU, Trainer

DOCUMENTS = [f"Chapter {n}: {'café au lait, ' * (n % 5 + 1)}\n\n\n".encode() for n in range(40)]
TEXT = b"".join(DOCUMENTS)


@pytest.fixture
def book(tmp_path):
    path = tmp_path / "book.txt"
    path.write_bytes(TEXT)
    return path


def test_the_demo_learns_and_follows_sdpa(book, capsys, monkeypatch):
    monkeypatch.setattr(demo, "ON_GPU", ON_CPU)
    demo.main([str(book), "--steps", "15", "--rows", "2", "--context", "96"])
    printed = capsys.readouterr().out
    losses = torch.tensor([[float(x) for x in pair] for pair in re.findall(r"loss, steps \S+ +(\S+) +(\S+)", printed)])
    assert losses[-1, 0] < losses[0, 0] / 2
    torch.testing.assert_close(losses[:, 0], losses[:, 1], atol=2e-3, rtol=0)
    assert "reference forward, reference backward" in printed
    assert re.search(r"peak memory.* [1-9][\d.]* +[1-9][\d.]*$", printed)


def test_a_packed_sequence_is_predicted_as_if_alone():
    batch = next(Corpus(DOCUMENTS, context=200).batches(2, "cpu"))
    model = Trainer(ON_CPU, demo.with_attn).model
    packed = model(batch.tokens, batch.positions, demo.with_attn(batch)).flatten(0, 1).split(batch.lengths)
    assert len(packed) > 4
    for logits, tokens in zip(packed, batch.tokens.flatten().split(batch.lengths), strict=True):
        assert any(bytes(tokens.tolist()) in document for document in DOCUMENTS)
        alone = batch._replace(tokens=tokens[None], positions=torch.arange(len(tokens))[None])
        torch.testing.assert_close(logits, model(alone.tokens, alone.positions, demo.with_sdpa(alone))[0])
    assert torch.equal(batch.tokens[:, 1:], batch.targets[:, :-1])


@pytest.mark.parametrize(
    "saved",
    [TEXT, codecs.BOM_UTF8 + TEXT, TEXT.replace(b"\n", b"\r\n")],
    ids=["utf-8", "marked", "crlf"],
)
def test_text_reads_the_same_however_it_was_saved(book, saved):
    book.write_bytes(saved)
    assert read_text([book]).documents == DOCUMENTS


def test_folders_are_read_without_their_hidden_and_binary_files(book, tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "config").write_text("hidden")
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8\0\0")
    text = read_text([tmp_path])
    assert text.documents == DOCUMENTS and text.summary.endswith("unreadable: 1")


def test_reading_stops_at_the_limit_and_says_so(book, monkeypatch):
    monkeypatch.setattr("examples.gpt.text.MAX_BYTES", len(TEXT) + 10)
    text = read_text([book, book, book])
    assert b"".join(text.documents) == TEXT + TEXT[:10] and "stopped reading" in text.summary


def test_patterns_and_the_home_folder_are_expanded_unless_a_file_has_that_name(book, monkeypatch):
    monkeypatch.setenv("HOME", str(book.parent))
    assert read_text([Path("~/*.txt")]).documents == DOCUMENTS
    (other := book.with_name("b[o]ok.txt")).write_text("other")
    assert read_text([other]).documents == [b"other"]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_passes_names_as_they_are(tmp_path):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    names = ["alice's", '"a"', "notes(1)", "$HOME", "$(x", "a;b", "`a`", "a&b|c>d", "#1", "a,b%", "a?s?q", "*", "é\\"]
    files = "FILES=" + " ".join(["-n.txt", r"my\ book", *names])
    command = ["make", "-s", "-o", f"{tmp_path}/.base", "demo", f"VENV={tmp_path}", "ARGS=--steps 1", files]
    printed = subprocess.check_output(command, cwd=Path(demo.__file__).parents[1], text=True)
    assert printed.splitlines() == ["-m", "examples.demo", "--steps", "1", "./-n.txt", "my book", *names]


def test_the_default_text_is_the_standard_library():
    assert {"argparse.py", "decoder.py"} <= {path.name for path in standard_library()}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "book.txt does not exist"),
        (b"", [], "there is no text in .*book.txt"),
        (b"short", ["--context", "64"], "has 5 bytes, and training needs at least 65"),
        (b"PK\3\4\0\0", [], "book.txt is not plain text"),
        (TEXT.decode().encode("cp1252"), [], "book.txt is not UTF-8"),
        (TEXT.decode().encode("utf-16"), [], "book.txt is not UTF-8"),
        (TEXT, ["--steps", "0"], "--steps must be at least 1, not 0"),
    ],
    ids=["missing", "empty", "short", "binary", "cp1252", "utf-16", "no steps"],
)
def test_bad_input_is_named(tmp_path, capsys, content, options, message):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path / "book.txt"), *options])
    assert re.search(message, capsys.readouterr().err)
