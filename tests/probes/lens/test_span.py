"""The word-span experiment: its trials, its records and its report."""

from pathlib import Path

import pytest

from layertap.probes import lens, load_report
from layertap.probes.lens import summary
from layertap.probes.lens.task import plan_trials
from layertap.probes.lens.words import occurrences
from layertap.store.errors import InputError

WORDS = {"dog": "pet", "red": "<script>colour", "square": "shape", "zebra": "horse"}


def test_the_default_trials_are_the_published_lists():
    trials = {(trial.k, trial.order): trial for trial in plan_trials(None, None, None, None, None)}
    assert list(trials) == [(k, order) for k in range(2, 7) for order in range(3)]
    assert [" ".join(trials[6, order].listed) for order in range(3)] == [
        "violin glacier fern submarine whale lantern",
        "whale lantern submarine violin glacier fern",
        "fern submarine lantern whale violin glacier",
    ]
    assert [trials[4, order].asked for order in range(3)] == ["submarine", "whale", "lantern"]
    assert trials[4, 0].controls == ["whale", "lantern"]
    assert "vehicle" in trials[4, 0].question


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"ks": [7]}, "k 7"),
        ({"words": {"a": "x", "A": "y"}}, "twice"),
        ({"words": {"oak": "tree", "elm": "Tree"}}, "no other has"),
        ({"instruction": "Remember them."}, "{items}"),
        ({"instruction": "{items}, like a whale."}, "give that word away"),
    ],
)
def test_an_unsound_task_is_refused_before_the_model_loads(options, named):
    with pytest.raises(InputError, match=named):
        lens.span("/no/model", **options)


def test_a_reply_contains_a_word_in_any_case_or_as_a_plural_but_not_inside_another():
    assert [bool(occurrences("fern", reply, whole=False)) for reply in ("FERN.", "ferns", "inferno")] == [1, 1, 0]
    assert occurrences("猫", "是猫吗") == [(1, 2)]


def test_each_trial_equals_a_reading_of_its_conversation_and_the_report_maps_it(text_store, backbone, tmp_path):
    wording = {"instruction": "{0} {count}: {items} is the list", "question": "a {property}?"}
    report = lens.span(store=text_store, words=WORDS, ks=[2, 4], max_new=3, out=tmp_path, **wording)
    assert report.rows[0]["instruction"] == "{0} 2: dog, red is the list"
    assert any("'zebra' has no single-token form" in finding for finding in report.findings)
    for trial, heat in zip(report.rows, report.maps, strict=True):
        turns, others = [trial["instruction"], trial["question"]], [word for word in WORDS if word not in heat.listed]
        reading = lens.read(backbone("gemma4"), conversation=turns, hold=heat.listed, controls=others, max_new=3)
        assert (trial["reply"], heat.tail) == (reading.conversation[-1].content, reading.residence.tail)
        for name in ("held", "co_presence", "co_presence_any_layer", "false_positives", "controls"):
            assert trial[name] == getattr(reading.residence, name)
        for word in (word for word in reading.residence.words if word["rank"]):
            assert heat.ranks[word["word"]][word["layer"]][heat.positions.index(word["position"])] == word["rank"]
    page = Path(report.html).read_text()
    assert page.count('aria-label="Layer') == sum(7 * len(heat.positions) for heat in report.maps)
    assert "does not mean forgotten" in page
    assert "<script>" not in page
    assert load_report(text_store, "span", out=tmp_path).rows == report.rows


def test_the_summary_shows_a_planted_first_item_effect_and_a_failed_control():
    def ranks(absent):
        lists = [("a", "b", "c"), ("c", "a", "b")]
        return [
            {"word": word, "listed": place is not None, "list_position": place, "rank": rank, "held": rank <= 8}
            for words in lists
            for word, place, rank in zip(words, (1, 2, None), (2, 50, absent))
        ]

    trial = {"k": 2, "held": 1, "co_presence": 1, "co_presence_any_layer": 1, "false_positives": 0}
    trials = [trial | {"correct": True, "others_named": named} for named in (0, 1)]
    places = summary.tables(trials, ranks(900))["list positions"]
    assert [(row["median_rank"], row["held"]) for row in places] == [(2, 2), (50, 0)]
    assert [row["same_words_when_absent"] for row in places] == [900, 900]
    sound, failed = (" ".join(summary.findings("m", "logit", trials, ranks(absent))) for absent in (900, 1))
    assert "1 of 1 words rank better when first" in sound
    assert "2 of 2 replies contain the asked word; 1 name no other" in sound
    assert ("no evidence" in sound, "no evidence" in failed) == (False, True)
