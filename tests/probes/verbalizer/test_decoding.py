import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from layertap.extractor import Encoder, extract
from layertap.probes.verbalizer import evaluate, verbalize
from layertap.probes.verbalizer.corpus import best_of
from layertap.store import import_states, open_store
from layertap.store.errors import InputError, MismatchError, NotFoundError
from tests import samples


def fve(query, states, query_mean, mean):
    return 1 - cdist([query - query_mean], states - mean, "cosine")[0] / 2


@pytest.fixture(scope="module")
def stored(photos):
    """The texts, their states, and the images' states, at the default layer."""
    return photos["texts"].column("text"), photos["texts"].read(5, "last"), photos["images"].read(5)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=7), st.integers(1, 9))
def test_the_best_of_k_is_the_mean_over_all_subsets(scores, k):
    subsets = itertools.combinations(scores, min(k, len(scores)))
    assert best_of(np.array(scores), k) == pytest.approx(np.mean([max(subset) for subset in subsets]))


def test_a_stored_text_gets_its_nearest_other_texts_beside_the_anchors(photos, stored):
    texts, states, _ = stored
    said = verbalize(photos, id=photos["texts"].ids[4], top=3)
    scores = fve(states[4], states, states.mean(0), states.mean(0))[others := texts != texts[4]]
    assert [row["text"] for row in said.rows] == list(dict.fromkeys(texts[others][np.argsort(-scores)]))[:3]
    assert said.anchors == pytest.approx({"replay": 1, "nearest": scores.max(), "random": scores.mean()}, abs=1e-5)
    assert said.anchors.items() <= said.rows[2].items()
    assert (said.gold, said.reencoded) == (texts[4], False)


def test_retrieval_for_a_stored_row_loads_no_model(photos):
    code = f"from layertap.probes.verbalizer import verbalize as v; v({photos.url!r}, id='3.png'); import sys"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_a_photo_is_centred_on_the_images_whether_stored_new_or_a_vector(photos, stored, tmp_path):
    texts, states, images = stored
    scores = fve(images[3], states, images.mean(0), states.mean(0))
    np.save(tmp_path / "state.npy", images[3])
    queries = [{"id": "3.png"}, {"image": samples.encoded(samples.picture(3))}]
    for query in [*queries, {"vector": tmp_path / "state.npy", "source": "images"}]:
        said = verbalize(photos, **query)
        assert (said.rows[0]["text"], said.reencoded) == (texts[scores.argmax()], "image" in query)
        assert said.anchors == pytest.approx({"replay": 1, "nearest": scores.max(), "random": scores.mean()}, abs=1e-4)


def test_a_photo_is_refused_without_an_image_mean_and_takes_one_from_another_store(photos, stored, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(samples.sentences(20, 7)))
    extract(tmp_path / "texts.txt", url := tmp_path / "texts.zarr", model=photos.recipe.model, layers=[5])
    with pytest.raises(InputError, match="--centre STORE"):
        verbalize(url, image=samples.encoded(samples.picture(3)))
    states, images = open_store(url)["texts"].read(5, "last"), stored[2]
    said = verbalize(url, vector=images[3], source="images", centre=photos)
    assert said.rows[0]["score"] == pytest.approx(fve(images[3], states, images.mean(0), states.mean(0)).max(), 1e-5)
    arrays = {"layer": np.array([5]), "images/id": photos["images"].ids.astype(str), "images/mean": images[None]}
    import_states(arrays, tmp_path / "foreign.zarr")
    with pytest.raises(MismatchError, match="foreign cannot centre"):
        verbalize(url, vector=images[3], source="images", centre=tmp_path / "foreign.zarr")


def test_replay_shows_a_model_that_does_not_reproduce_the_states(photos, stored, backbone, tmp_path):
    texts, states, _ = stored
    arrays = {"layer": np.array([5]), "texts/id": np.arange(120).astype(str), "texts/text": texts.astype(str)}
    arrays |= {"texts/last": states[None, ::-1], "texts/mean": states[None]}
    import_states(arrays, tmp_path / "mixed.zarr", recipe=photos.recipe)
    said = verbalize(tmp_path / "mixed.zarr", id="0", replay=True, backbone=backbone)
    assert said.anchors["replay"] == pytest.approx(fve(states[0], states[-1:], *[states.mean(0)] * 2)[0], abs=1e-4)
    assert "does not reproduce" in said.notes[0]


def test_samples_are_scored_as_the_extractor_would_encode_them_and_a_seed_repeats_them(photos, stored, trained):
    options, states = trained[0] | {"text": "a red dog", "mode": "generate", "k": 6, "top": 6}, stored[1]
    said = verbalize(photos, **options)
    encoder = Encoder(photos.recipe, [5], groups=["texts"])
    texts = ["a red dog", *(row["text"] for row in said.rows), said.samples["shuffled"]]
    query, *others = encoder.texts(texts)["last"][0]
    encoder.close()
    *own, shuffled = fve(query, np.array(others), states.mean(0), states.mean(0))
    assert [row["score"] for row in said.rows] == pytest.approx(sorted(own, reverse=True), abs=1e-4)
    assert [said.controls[name] for name in ("best_of_k", "shuffled_best_of_k")] == pytest.approx(
        [own[0], shuffled], 1e-4
    )
    assert said.controls["nats_own"] != said.controls["nats_shuffled"]
    assert verbalize(photos, **options) == said
    assert verbalize(photos, **options, seed=1).rows != said.rows


def test_seeded_is_the_better_of_retrieval_and_generation(photos, trained):
    for id_ in ("0.png", "1.png", *photos["texts"].ids[:2]):
        retrieved = verbalize(photos, id=id_).rows[0]["score"]
        seeded = verbalize(photos, id=id_, mode="seeded", k=4, **trained[0])
        assert seeded.rows[0]["score"] == max(retrieved, seeded.controls["best_of_k"])


@pytest.mark.parametrize("on", ["texts", "images"])
def test_an_evaluation_has_its_anchors_curves_and_controls(photos, stored, trained, on):
    texts, states, images = stored
    report = evaluate(photos, on=on, k=6, **trained[0])
    score = {(row["method"], row["k"]): row["score"] for row in report.rows}
    for method in ("generated", "seeded", "shuffled vector", "random texts"):
        curve = [score[method, k] for k in (1, 2, 4, 6)]
        assert curve == sorted(curve)
    assert score["seeded", 1] >= score["nearest", None] - 1e-6
    assert score["random texts", 1] == pytest.approx(score["random", None], abs=1e-6)
    assert score["generated", 6] != score["shuffled vector", 6]
    assert all(row["replay"] == pytest.approx(1, abs=1e-4) for row in report.rows)

    owners, ids = photos["texts"].column("image_id"), [row["id"] for row in report.tables["examples"]]
    rows = photos[on].locate(ids)
    asked = np.isin(owners, ids if on == "images" else owners[rows])
    pool = states[~np.isin(owners, owners[np.isin(texts, texts[asked])])]
    queries, centre = (images[rows], images.mean(0)) if on == "images" else (states[rows], pool.mean(0))
    scores = np.array([fve(query, pool, centre, pool.mean(0)) for query in queries])
    assert report.counts == {"queries": len(ids), "pool": len(pool)}
    assert [score["nearest", None], score["random", None]] == pytest.approx([scores.max(1).mean(), scores.mean()], 1e-5)


def test_without_a_prefix_an_evaluation_scores_retrieval_alone(photos, backbone, tmp_path):
    report = evaluate(photos, out=tmp_path, backbone=backbone)
    assert {row["method"] for row in report.rows} == {"replay", "nearest", "random", "random texts"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, InputError, "exactly one"),
        ({"id": "0.png", "text": "a"}, InputError, "exactly one"),
        ({"id": "none"}, NotFoundError, "no id 'none'"),
        ({"text": " "}, InputError, "empty"),
        ({"text": "a", "source": "images"}, InputError, "from texts"),
        ({"vector": [1.0] * 31}, InputError, "32 values, not 31"),
        ({"vector": [np.nan] * 32}, InputError, "NaN"),
        ({"id": "0.png", "layer": 4}, InputError, "3, 5"),
        ({"id": "0.png", "k": 257}, InputError, "1 to 256"),
        ({"id": "0.png", "mode": "generate"}, NotFoundError, "verbalizer train"),
        ({"id": "0.png", "mode": "retrieve", "prefix": "plain"}, InputError, "no prefix"),
        ({"image": "/no/such.png"}, InputError, "Cannot read"),
    ],
)
def test_bad_input_is_refused_with_its_cause(photos, options, error, message):
    with pytest.raises(error, match=message):
        verbalize(photos, **options)
