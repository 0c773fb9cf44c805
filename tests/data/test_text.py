"""Text files, read with a real tokenizer that has a token per byte."""

import numpy as np
import pytest
import tiny_models
import torch

from stability_gap.data.holdout import with_validation_set, without_trained_examples
from stability_gap.data.text import text_files
from stability_gap.errors import InputError
from stability_gap.models import HuggingFace

NUMBERS = "".join(f"Grüße {number:06d}\n" for number in range(300))  # 15 bytes a line.


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folders = (
        make(tmp_path_factory.mktemp("lm")) for make in (tiny_models.gpt2, tiny_models.llama)
    )
    return [HuggingFace(str(folder)).data_arguments()["tokenizer"] for folder in folders]


@pytest.fixture
def read(tokenizers, tmp_path):
    def write_and_read(contents, length=15, tokenizer=tokenizers[0]):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        return text_files([str(tmp_path / name) for name in contents], length, tokenizer=tokenizer)

    return write_and_read


def test_every_tenth_stretch_is_held_out_and_the_rest_is_trained_on(read, tokenizers):
    (task,) = read({"de.txt": NUMBERS})
    lines = NUMBERS.splitlines(keepends=True)
    held_out = [line for number, line in enumerate(lines) if number % 30 >= 27]
    assert tokenizers[0].batch_decode(task.test.tokens) == held_out
    assert tokenizers[0].batch_decode(task.train.tokens) == sorted(set(lines) - set(held_out))
    assert (task.name, task.classes, task.train.shape) == ("de", 257, (15,))


def test_rows_fit_the_model_and_start_with_its_special_token(read, tokenizers):
    plain, started = (read({"a": NUMBERS}, None, tokenizer)[0].train for tokenizer in tokenizers)
    assert plain.shape == started.shape == (tiny_models.POSITIONS,)
    assert (started.tokens[:, 0] == 256).all() and not (plain.tokens == 256).any()
    assert torch.equal(started.tokens[0, 1:], plain.tokens[0, :-1])
    with pytest.raises(InputError, match=r"data\.length must be at most 32"):
        read({"a": NUMBERS}, 33)


def test_a_test_row_that_any_file_trains_on_is_left_out(read, tokenizers):
    quoting = f"As they say: {NUMBERS[27 * 13 : 29 * 13]}{NUMBERS.replace('G', 'g')}"
    first, _ = read({"a": NUMBERS, "b": quoting})
    assert len(first.test) == 28
    assert tokenizers[0].decode(first.test.tokens[0]) == "Grüße 000029\n"


@pytest.mark.parametrize("kind", [0, 1], ids=["plain", "with a start token"])
def test_a_file_without_any_new_test_text_is_refused(read, tokenizers, kind):
    with pytest.raises(InputError, match="All held-out text of 'a' also occurs"):
        read({"a": "Again and again. " * 100}, tokenizer=tokenizers[kind])


def test_a_validation_row_that_is_trained_on_is_left_out(read, tokenizers):
    lines = NUMBERS.splitlines(keepends=True)
    lines[296] = lines[0]  # The last training row.
    (task,) = read({"a": "".join(lines)})
    task = without_trained_examples({"a": with_validation_set(task, tail=False)})["a"]
    assert len(task.test) == 270 // 6 - 1
    assert tokenizers[0].decode(task.test.tokens[-1]) == lines[295]


def test_files_of_one_name_are_told_apart_by_their_folders(read):
    tasks = read({"en/all.txt": NUMBERS, "de/all.txt": NUMBERS.lower()})
    assert [task.name for task in tasks] == ["en/all.txt", "de/all.txt"]


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(read):
    windows = NUMBERS.replace("\n", "\r\n").encode("utf-8-sig")
    clean, saved = read({"a": NUMBERS, "b": windows})
    assert np.array_equal(clean.train.tokens, saved.train.tokens)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NUMBERS.encode("latin-1"), "is not UTF-8 text, from byte 2 on"),
        (NUMBERS.encode("utf-16"), "is not UTF-8 text"),
        (("plain " * 99).encode("utf-16-le"), "has null bytes"),
        ("", "has 0 tokens"),
        ("x" * 149, "has 149 tokens, .* at least 150"),
    ],
    ids=["latin-1", "utf-16", "utf-16 without a mark", "empty", "short"],
)
def test_a_file_that_cannot_be_used_is_named(read, content, message):
    with pytest.raises(InputError, match=rf"bad\.txt {message}"):
        read({"good.txt": NUMBERS, "bad.txt": content})


def test_bad_settings_are_named(tokenizers, tmp_path):
    for files, message in (
        ([str(tmp_path / "gone.txt")], "No such file"),
        ("en.txt", "must be a list"),
        (["a", "a"], "lists a file twice"),
    ):
        with pytest.raises(InputError, match=message):
            text_files(files, tokenizer=tokenizers[0])
    with pytest.raises(InputError, match="needs a causal language model"):
        text_files(["en.txt"])
