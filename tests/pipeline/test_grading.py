"""Graders on many spellings, metrics against their definitions, and the intervals' coverage."""

import itertools
import math
import re
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from pipeline.base.errors import JobError, RowError
from pipeline.config.sections import GRADER_NAMES, Eval, Sampling
from pipeline.grading.graders import GRADERS
from pipeline.grading.grades import Grading
from pipeline.grading.intervals import ExponentialOfRatio, Proportion, Ratio
from pipeline.grading.metrics import metrics_of
from pipeline.prompts.expressions import Expression

RIGHT, WRONG, NONE = "right", "wrong", "no_answer"


def graded(rows, gold, task="generate", choices=(), **keys):
    """`rows` has the completions of each row, or the cells that replace a sound sample's."""
    records = [
        {"row_index": index, "sample_index": number, "finish_reason": "stop", "error_code": None}
        | {"answer": gold, "completion": ""}
        | ({"completion": sample} if isinstance(sample, str) else sample)
        for index, samples in enumerate(rows)
        for number, sample in enumerate(samples)
    ]
    prompt = {"choices": choices, "choices_column": None}
    manifest = SimpleNamespace(
        config={"task": {"name": task}, "prompt": prompt, "sampling": {}},
        output_schema=pa.schema(dict.fromkeys(records[0], pa.null())),
        carried={"answer": "answer"},
        opens_thought=False,
    )
    return Grading(Eval(**keys), manifest).grade(lambda: records)


def verdict(grader, text, gold, **keys):
    line = graded([[text]], gold, grader=grader, **keys).iloc[0]
    return line.problem or (RIGHT if line.score else WRONG)


def values(grades, main="accuracy", ks=()):
    return {name: ratio.value for name, ratio in metrics_of(grades, main, ks).items()}


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (r"\boxed{18}. That took 2 steps", "9 * 2 = 18\n#### 18", RIGHT),
        (r"\boxed{2}. That took 18 steps", "#### 18", WRONG),
        (r"First \boxed{3}, no: \boxed{\text{18 eggs}}", 18, RIGHT),
        (r"\boxed{3 \times 6 = 18}", 18, RIGHT),
        ("So 18.\n#### 18\n\nNext, 5 apples", 18, RIGHT),
        ("#### 1. Add them\n9 + 9 = 18", 18, RIGHT),
        ("#### Step 1\nIt makes 18", 18, RIGHT),
        ("#### $1,250", "#### 1250", RIGHT),
        ("1250", "#### 1,250", RIGHT),
        (r"$\boxed{\$1{,}250}$", 1250, RIGHT),
        (r"\boxed{1,\!250}", 1250, RIGHT),
        ("The answer is 18, after 3 days.", 18, RIGHT),
        ("The answer is 9 + 9 = 18. Check: 18 - 9 = 9", 18, RIGHT),
        ("**Answer:** 18\nConfidence: 90", 18, RIGHT),
        ("Final answer:\n\n18 dollars for 2 people", 18, RIGHT),
        ("The answer is 3. Wait, the answer is 18.", 18, RIGHT),
        ("The answer is below. It is 18", 18, RIGHT),
        ("She makes $18.00.", 18, RIGHT),
        ("It is...18", 18, RIGHT),
        ("18%", "18", RIGHT),
        ("018", 18.0, RIGHT),
        ("180", 18, WRONG),
        ("1.8", 18, WRONG),
        ("18.5", 18, WRONG),
        ("-18", 18, WRONG),
        ("It fell to \u221218", -18, RIGHT),
        ("a loss of -$18", -18, RIGHT),
        ("pages 16-18", 18, RIGHT),
        ("1,2,18", 18, RIGHT),
        ("3/4", 0.75, RIGHT),
        (r"\boxed{-\dfrac{3}{4}}", "-.75", RIGHT),
        (r"\frac34", 4, WRONG),
        ("1.8e1", 18, RIGHT),
        ("9007199254740993", 9007199254740992, WRONG),
        ("1/0", 18, WRONG),
        ("<think>It may be 18.</think>It is 5.", 18, WRONG),
        (r"<think>\boxed{5}</think>18", 18, RIGHT),
        ("<think>It is 18", 18, NONE),
        ("I do not know.", 18, NONE),
        ("", 0, NONE),
        ("7" * 5000, 7, NONE),
    ],
    ids=lambda value: str(value)[:30],
)
def test_number(text, gold, expected):
    assert verdict("number", text, gold) == expected


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (r"\boxed{18}. That took 2 steps", "18", RIGHT),
        (r"So $\boxed{0.5}$.", r"\frac{1}{2}", RIGHT),
        (r"\boxed{\dfrac12}", r"Halve it: $\boxed{\frac{1}{2}}$.", RIGHT),
        (r"\boxed{\frac{1}{3}}", r"\frac{1}{2}", WRONG),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", RIGHT),
        (r"\boxed{2.83}", r"2\sqrt{2}", WRONG),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", RIGHT),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", RIGHT),
        (r"\boxed{(2, 1)}", "(1,2)", WRONG),
        (r"\boxed{[1, 2)}", "(1,2]", WRONG),
        (r"\boxed{90}", r"90^\circ", RIGHT),
        (r"\boxed{x = 5}", "$5$", RIGHT),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", RIGHT),
        (r"\boxed{033}", 33, RIGHT),
        ("The answer is $204$.", 204, RIGHT),
        ("#### 18\nThat took 2 steps", "9 * 2\n#### 18", RIGHT),
        (r"<think>\boxed{4}</think>\boxed{5}", 4, WRONG),
        ("No idea.", 4, NONE),
    ],
)
def test_math(text, gold, expected):
    assert verdict("math", text, gold) == expected


def test_math_works_outside_the_main_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(verdict("math", r"\boxed{2/4}", "0.5")))
    thread.start()
    thread.join()
    assert found == [RIGHT]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("B", "B", RIGHT),
        (" b.", 1, RIGHT),
        ("(B) Paris", "1", RIGHT),
        ("B. Paris\nIt lies on the Seine.", "Paris", RIGHT),
        ("A is wrong, so the answer is (B).", "(B)", RIGHT),
        ("The answer is A because it rains.", "A", RIGHT),
        ("The answer is a city: Rome.\n**B**", "B", RIGHT),
        ("Answer: **Option B**", "b", RIGHT),
        (r"\boxed{\text{B}}", "B", RIGHT),
        ("The answer is C", "B", WRONG),
        ("A city that I like", "A", NONE),
        ("Berlin", "B", NONE),
        ("The answer is E", "B", NONE),
    ],
)
def test_a_generated_choice(text, gold, expected):
    assert verdict("choice", text, gold, choices=["Rome", "Paris", "Oslo"]) == expected


@pytest.mark.parametrize(
    ("text", "gold", "pattern", "expected"),
    [
        (' "New  York".\n', "new york", None, RIGHT),
        ("**Paris**", ["Lutetia", "Paris"], None, RIGHT),
        ("True", True, None, RIGHT),
        ("In Paris", "Paris", None, WRONG),
        ("1.5", "15", None, WRONG),
        (" ", "Paris", None, NONE),
        ("<a>no</a> or <a>Yes</a>", "yes", "<a>(.*?)</a>", RIGHT),
        ("yes, then no", "yes", "yes|no", WRONG),
        ("maybe", "yes", "yes|no", NONE),
    ],
)
def test_exact_and_regex(text, gold, pattern, expected):
    assert verdict("regex" if pattern else "exact", text, gold, pattern=pattern) == expected


ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("<|channel>thought\n", "<channel|>"),
        ("[THINK]", "[/THINK]"),
        (ANALYSIS, FINAL),
    ],
)
def test_every_models_reasoning_is_skipped(start, end):
    for opening in (start, ""):  # the prompt may have opened it
        assert verdict("number", rf"{opening}\boxed{{5}}{end}18", 18) == RIGHT
        assert verdict("exact", f"{opening}Rome?{end}Paris", "Paris") == RIGHT
    assert verdict("number", f"{start}It is 18", 18) == NONE
    assert verdict("number", "18<|end|>", 18) == RIGHT


def test_a_classifier_is_graded_by_the_column_that_is_named():
    rows = [[{"completion": None, "predicted_label": "yes", "scores": [2.5]}]]
    for grader in ("exact", "choice", "mean", "perplexity"):
        with pytest.raises(JobError, match="task=classify gives no completion"):
            graded(rows, "yes", "classify", grader=grader)
    assert graded(rows, "yes", "classify", grader="exact", column="predicted_label").score[0] == 1
    assert graded(rows, None, "classify", grader="mean", column="scores").score[0] == 2.5


def test_every_name_has_its_grader():
    assert tuple(GRADERS) == GRADER_NAMES


def test_what_has_no_grade_counts_as_wrong():
    failed = {"error_code": "bad_row", "finish_reason": "error", "completion": None}
    cut_off = {"finish_reason": "length", "completion": "7"}
    rows = [["7"], [failed], [cut_off], ["none"], [{"answer": None, "completion": "7"}]]
    grades = graded(rows, 7, grader="number")
    assert grades.problem.tolist()[1:] == ["failed", "cut_off", "no_answer", "no_gold"]
    assert values(grades) == {"accuracy": 0.2}
    assert values(graded(rows, 7, grader="number", grade_cut_off=True)) == {"accuracy": 0.4}
    with pytest.raises(JobError, match="no gold answer, such as 'Paris'"):
        graded(rows, "Paris", grader="number")


def accuracy_of_choosing(picks, golds, choices, **keys):
    scored = {"choice_logprobs": [-1.0] * len(choices)}
    pairs = zip(picks, golds, strict=True)
    rows = [[scored | {"choice_index": pick, "answer": gold}] for pick, gold in pairs]
    return graded(rows, None, "choose", choices, grader="choice", **keys).score.mean()


@pytest.mark.parametrize(
    ("golds", "picks"),
    [
        ([1, 2, 3], [0, 1, 2]),  # 3 is no index
        ([1.0, 3.0], [0, 2]),
        ([0, 1, 2], [0, 1, 2]),  # 0 is no choice
        (["0", "1", "2"], [0, 1, 2]),
        (["1", "2"], [0, 1]),  # text is the choice's own
        ([True, False], [1, 0]),
    ],
)
def test_gold_numbers_are_read_as_their_whole_column_allows(golds, picks):
    assert accuracy_of_choosing(picks, golds, ["1", "2", "3"]) == 1


def test_gold_numbers_that_fit_both_readings_need_a_word():
    job = [0, 1], [1, 2], ["1", "2", "3"]
    with pytest.raises(JobError, match="At row 0, the gold answer 1 may be") as caught:
        accuracy_of_choosing(*job)
    as_choice, as_index = re.findall("'eval.answer_column=(.*?)'", str(caught.value))
    assert accuracy_of_choosing(*job, answer_column=as_choice) == 1
    assert accuracy_of_choosing([1, 2], *job[1:], answer_column=as_index) == 1
    assert accuracy_of_choosing([1, 0], [1, 0], ["0", "1"]) == 1  # the readings agree


def half_marks(completion, row):
    return 0.5


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"grader": "mean", "column": "completion", "answer_column": "answer"}, "answer_column"),
        ({"grader": "mean", "k": (1,)}, "no use for eval.k"),
        ({"grader": f"{__name__}:half_marks", "k": (1,)}, "eval.k is not used"),
    ],
)
def test_a_key_that_a_mean_does_not_use_is_named(caplog, keys, warning):
    assert graded([["0.5"]], 3, **keys).score.tolist() == [0.5]
    assert warning in caplog.text


def test_normalising_by_length_can_change_the_choice():
    scored = {"choice_index": 0, "choice_logprobs": [-2.0, -3.0]}
    grades = graded([[scored]], 1, "choose", ["no", "by all means"], grader="choice")
    assert values(grades) == {"accuracy": 0, "accuracy_norm": 1}


@pytest.mark.parametrize(
    ("texts", "keys", "mean"),
    [
        (["4", " 2.\n", "nan"], {}, 2),
        (['{"ok": true}', '{"ok": false}', '{"ok": tr', "[]"], {"column": "completion.ok"}, 0.25),
        (["Score: 4/5", "Score: 1/5"], {"pattern": r"(\d)/5"}, 2.5),
        (["-1", "-4", "?"], {}, -3),
    ],
)
def test_the_mean_of_a_judges_score(texts, keys, mean):
    grades = graded([[text] for text in texts], None, grader="mean", **keys)
    assert values(grades, "mean") == {"mean": mean}


def test_pass_and_majority_follow_their_definitions():
    spellings = {1: ["1", "1.0"], 2: ["2", "4/2"], 3: ["3"], None: ["?"]}
    random = np.random.default_rng(0)
    rows = [[[*spellings][at] for at in random.integers(4, size=6)] for _ in range(40)]
    rows.append([None] * 6)
    texts = [[str(random.choice(spellings[answer])) for answer in row] for row in rows]
    found = values(graded(texts, 1, grader="number"), ks=(1, 3, 6))

    def vote(answers):
        counts = Counter(filter(None, answers))
        winners = [answer for answer in counts if counts[answer] == max(counts.values())]
        return 1 / len(winners) if 1 in winners else 0

    for k in (1, 3, 6):
        draws = [1 in draw for row in rows for draw in itertools.combinations(row, k)]
        assert found[f"pass@{k}"] == pytest.approx(np.mean(draws))
        votes = [vote(row[start : start + k]) for row in rows for start in range(0, 6, k)]
        assert found[f"maj@{k}"] == pytest.approx(np.mean(votes))
    assert values(graded([["?", "?"]], 1, grader="number"))["maj@2"] == 0


def test_equal_mathematics_votes_together():
    texts = [r"\boxed{1/2}", r"\boxed{0.5}", r"\boxed{\frac{2}{4}}", r"\boxed{3}", r"\boxed{3}"]
    assert values(graded([texts], 3, grader="math"))["maj@5"] == 0


def shares(scores):
    return Proportion(pd.Series(scores, dtype=float), pd.Series(np.ones(len(scores))))


@pytest.mark.parametrize("right", [0, 1, 5, 8])
def test_single_samples_have_wilsons_interval(right):
    found = shares([1] * right + [0] * (8 - right)).estimate()
    assert (found.low, found.high) == pytest.approx(
        stats.binomtest(right, 8).proportion_ci(method="wilson")
    )


def test_paired_tests_are_the_textbook_ones():
    assert shares([1] * 6 + [0] * 4).minus(shares([0] * 10)).p == pytest.approx(2 / 2**6)
    first, second = np.random.default_rng(0).random((2, 12))
    found = shares(first).minus(shares(second))
    test = stats.ttest_rel(first, second)
    assert (found.low, found.high, found.p) == pytest.approx(
        (*test.confidence_interval(), test.pvalue)
    )


def accuracy(rows, samples, a, b):
    """Questions differ in difficulty, so a row's samples agree with each other."""

    def trial(random):
        return shares(random.binomial(samples, random.beta(a, b, rows)) / samples).estimate()

    return trial, a / (a + b)


def gain(rows, samples):
    def trial(random):
        chances = random.beta(0.5, 0.5, rows)
        before, after = (random.binomial(samples, p) / samples for p in (0.8 * chances, chances))
        return shares(after).minus(shares(before))

    return trial, 0.1


def perplexity(random):
    tokens = pd.Series(random.integers(20, 400, 100))
    return ExponentialOfRatio(tokens * random.normal(3, 0.5, 100), tokens).estimate()


def rating(random):
    return Ratio(pd.Series(random.integers(1, 6, 50)), pd.Series(np.ones(50))).estimate()


SIMULATIONS = {
    "one sample": accuracy(200, 1, 2, 3),
    "30 rows of 16 samples": accuracy(30, 16, 0.4, 0.6),
    "64 samples that mostly agree": accuracy(100, 64, 0.2, 0.8),
    "16 samples that hardly agree": accuracy(100, 16, 30, 20),
    "a paired difference": gain(200, 1),
    "a paired difference of 16 samples": gain(60, 16),
    "perplexity": (perplexity, math.exp(3)),
    "a mean": (rating, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SIMULATIONS)
def test_the_intervals_cover_the_truth_95_times_in_100(name):
    trial, truth = SIMULATIONS[name]
    random = np.random.default_rng(0)
    found = [trial(random) for _ in range(2000)]
    coverage = np.mean([each.low <= truth <= each.high for each in found])
    print(f"{name}: {coverage:.1%}")
    assert 0.93 <= coverage <= 0.97


ROW = {"level": 4, "none": None, "Question text": "a b", "verdict": '{"score": 5}', "tags": ["x"]}


def expression(source):
    return Expression(source, "where", list(ROW))


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("Level > 3 and 'x' in tags", True),
        ("question text", "a b"),
        ("row['Question text'].split() | length", 2),
        ("verdict.score - level", 1),
        ("verdict.absent", None),
        ("row['none'] > 3 or 3 >= row['none'] or 'a' in row['none'] or level == 4", True),
        ("row['none'] + 1", None),
        ("row['none'].startswith('a')", None),
        ("row['none'] is none", True),
        ("verdict.__class__", None),
        ("{'a': {'b': 1}}.a.b", 1),
    ],
)
def test_an_expression(source, value):
    assert expression(source)(ROW) == value


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("levle > 3", JobError, "Did you mean level"),
        ("{{ level }}", JobError, "no braces"),
        ("level = 3", JobError, "no Jinja expression"),
        ("1) %}{% set a = (2", JobError, "no Jinja expression"),
        ("", JobError, "no Jinja expression"),
        ("tags | random", JobError, "random"),
        ("verdict > 3", RowError, "| float"),
        ("row['absent']", RowError, "no column 'absent'"),
    ],
)
def test_a_faulty_expression(source, error, message):
    with pytest.raises(error) as raised:
        expression(source)(ROW)
    assert message in str(raised.value)


def test_the_gold_answer_is_shown_as_it_was_compared():
    assert graded([["3"]], "9 * 2 = 18\n#### 18", grader="number").gold[0] == "18"
    assert graded([["3"]], ["Paris.", "Lyon"], grader="exact").gold[0] == "paris or lyon"


@pytest.mark.parametrize(
    ("keys", "binds_all"),
    [
        ({}, False),
        ({"regex": "a"}, True),
        ({"from_columns": ("json_schema",)}, True),
        ({"regex": "a", "thinking_budget": 0}, False),
        ({"regex": "a", "from_columns": ("thinking_budget",)}, False),
        ({"from_columns": ("regex",), "grammar_after_reasoning": True}, False),
    ],
)
def test_a_grammar_leaves_no_room_for_a_thought_unless_it_comes_after_one(keys, binds_all):
    assert Sampling(**keys).grammar_binds_all == binds_all
