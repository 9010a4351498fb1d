import re
from collections import Counter
from pathlib import Path

import pytest
from analysis.tiny_lms import word_tokenizer

from geomcallbacks import SetupError
from geomcallbacks.analysis.diagnostics import SETS, diagnostic_problems
from geomcallbacks.analysis.examples import Problem, read_passages, read_problems
from geomcallbacks.analysis.language_data import Collate, Encoder, TokenizedExample

GOOD = '{"prompt": "café a\u2028b", "answer": 1.50, "group": "g", "id": 7}'


def written(content, name="data.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_line_ends_byte_order_marks_and_blank_lines_change_nothing(mark, end):
    path = written(mark + end.join([GOOD, " ", '{"prompt": "p", "answer": "a"} ', ""]))
    assert read_problems(path) == [
        Problem("café a\u2028b", "1.50", "g", "Line 1 of data.jsonl"),
        Problem("p", "a", "val", "Line 3 of data.jsonl"),
    ]
    assert read_passages(written(f"{mark} é b {end}{end}c", "a.txt")) == ["é b", "c"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "p", "answer": "a",}', "not JSON"),
        (b'["p", "a"]', "not an object"),
        (b'{"prompt": "p"}', "no 'answer'"),
        (b'{"prompt": "p", "answer": null}', "null as its answer"),
        (b'{"prompt": " ", "answer": "a"}', "as its prompt"),
        (b'{"prompt": "p", "answer": ["a", "b"]}', "as its answer"),
        (b'{"prompt": "p", "answer": "a", "Group": "g"}', "Spell it 'group'"),
        (b'{"prompt": "\\ud83d", "answer": "a"}', "surrogate"),
        (b'{"prompt": "caf\xe9", "answer": "a"}', "not UTF-8"),
        (b'{"prompt": "p", "answer": "a", "group": "G."}', "an earlier line 'g'"),
        (b"{\0", "NUL"),
    ],
)
def test_a_bad_line_is_named_by_number(line, message):
    with pytest.raises(SetupError, match=f"Line 3 of data.jsonl .*{message}"):
        read_problems(written(GOOD.encode() + b"\r\n\r\n" + line))


class Characters:
    """A token for each character, except that "ab" is one."""

    bos_token_id = None

    def encode(self, text, **_):
        return list(map(ord, text.replace("ab", "@")))


@pytest.mark.parametrize(
    ("prompt", "answer", "separator", "expected"),
    [
        ("x is", "y", " ", ("x is", " y")),
        ("x is ", "y", " ", ("x is", " y")),
        ("x is", " y", " ", ("x is", " y")),
        ("x:\n", "y", " ", ("x:\n", "y")),
        ("1+1=", "2", "", ("1+1=", "2")),
        ("xa", "by", "", ("xa", "by")),
    ],
)
def test_prompt_and_answer_are_joined_once_and_never_share_a_token(
    prompt, answer, separator, expected
):
    [example] = Encoder(Characters(), None).problems([Problem(prompt, answer, "g", "")], separator)[
        "g"
    ]
    text = "".join(map(chr, example.tokens))
    assert (text[: example.unscored], text[example.unscored :]) == expected


def test_a_start_token_is_kept_and_an_end_token_is_not():
    problems = [Problem("a b", "c", "g", "Line 4")]
    wrapped, bare = word_tokenizer("abc", "<s> $A </s>"), word_tokenizer("abc")
    assert Encoder(wrapped, 4).problems(problems, " ") == {"g": [TokenizedExample((0, 3, 4, 5), 3)]}
    assert Encoder(bare, 4).problems(problems, " ") == {"g": [TokenizedExample((3, 4, 5), 2)]}
    with pytest.raises(SetupError, match="Line 4 has 4 tokens, and the model takes 3"):
        Encoder(wrapped, 3).problems(problems, " ")


def test_passages_are_a_sample_of_the_long_lines():
    texts = [f"{n:03d}-----" if n % 2 else "= x =" for n in range(200)]
    encoder = Encoder(Characters(), 50)
    kept = ["".join(map(chr, each.tokens)) for each in encoder.passages(texts, 6, 20, seed=0)]
    assert len(set(kept)) == 20
    assert all(re.fullmatch(r"\d\d[13579]---", text) for text in kept)
    assert max(kept) > "100"
    with pytest.raises(SetupError, match=r"Only 0 of 200 lines have 9 tokens .*about 5"):
        encoder.passages(texts, 9, 20, seed=0)


def test_only_answers_are_labelled():
    batch = Collate("left")([TokenizedExample((5, 6, 7), 2), TokenizedExample((8, 9), 1)])
    assert {name: rows.tolist() for name, rows in batch.items()} == {
        "input_ids": [[5, 6, 7], [0, 8, 9]],
        "attention_mask": [[1, 1, 1], [0, 1, 1]],
        "labels": [[-100, -100, 7], [-100, -100, 9]],
    }


def solve(group, question):
    if group == "agreement":
        return "are" if question.split()[1].endswith("s") else "is"
    if group == "arithmetic":
        return str(sum(map(int, re.findall(r"\d+", question))))
    [kind] = re.findall(r"is a (\w+)\.", question)
    return re.search(rf"Every {kind} is (\w+)", question)[1]


@pytest.mark.parametrize("group", SETS)
def test_diagnostic_sets_are_distinct_balanced_and_right(group):
    problems = diagnostic_problems([group])
    questions = [problem.prompt.rpartition("\n")[2] for problem in problems]
    assert problems == diagnostic_problems([group]) != diagnostic_problems([group], seed=1)
    assert len(set(questions)) == len(problems) >= 160
    counts = Counter(problem.answer for problem in problems)
    assert max(counts.values()) / len(problems) <= (0.5 if group == "agreement" else 0.2)
    if group != "word_meaning":
        assert [solve(group, each) for each in questions] == [each.answer for each in problems]
