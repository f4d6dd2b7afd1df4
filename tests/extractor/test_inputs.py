import csv
import gzip
import io
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from layertap.extractor.inputs import Options, locate_images, read_input
from layertap.store.errors import InputError
from tests import samples

RECORDS = [
    {"id": "007", "image": "a.jpg", "caption": "Un café, noir", "size": 2, "code": "01"},
    {"id": "8", "image": "a.jpg", "caption": 'The "first"; cup', "size": 2, "code": "02"},
    {"id": "9", "image": "b.jpg", "caption": "Tea", "size": 3, "code": "03"},
]


def delimited(delimiter=",", header=str, **options):
    buffer = io.StringIO()
    rows = [[header(name) if name in ("id", "image", "caption") else name for name in RECORDS[0]]]
    csv.writer(buffer, delimiter=delimiter, **options).writerows(rows + [record.values() for record in RECORDS])
    return buffer.getvalue()


def parquet(records):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_input(folder / name, Options(**options))


SAME = {
    "clean.csv": delimited(),
    "tabs.tsv": delimited("\t"),
    "tabs.txt": delimited("\t"),
    "semicolons.csv": delimited(";"),
    "bom.CSV": "\ufeff" + delimited(quoting=csv.QUOTE_ALL),
    "old-mac.csv": delimited(lineterminator="\r"),
    "upper.csv": delimited(header=lambda name: f" {name.upper()} "),
    "title.csv": "Captions,,,,\n\n" + delimited().replace("\r\n", "\r\n,,,,\r\n\r\n"),
    "sep.csv": "sep=;\n" + delimited(";"),
    "trailing.csv": delimited(lineterminator="\n").replace("\n", ",\n"),
    "packed.csv.gz": gzip.compress(delimited().encode()),
    "rows.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "rows.json": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=1),
    "rows.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_a_table_gives_the_same_rows(tmp_path, name):
    dataset = read(tmp_path, name, SAME[name])
    assert (dataset.images.ids, dataset.images.columns) == (["a.jpg", "b.jpg"], {"size": [2, 3]})
    assert dataset.texts.ids == ["007", "8", "9"]
    assert dataset.texts.contents == [record["caption"] for record in RECORDS]
    assert dataset.texts.owners == ["a.jpg", "a.jpg", "b.jpg"]
    assert dataset.texts.columns == {"size": [2, 2, 3], "code": ["01", "02", "03"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b,c\n", "a.csv, line 3: 3 fields"),
        ("a.csv", 'id,text\n1,"a\nb"\n2\n', "a.csv, line 4: 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: a double quote"),
        ("a.csv", "id,text\n1,a\n1,b\n", "line 3: the id '1' is already used.*line 2"),
        ("a.csv", "id,text\n1,a\n,b\n", "line 3: 'id' is empty"),
        ("a.csv", "text,text\na,b\n", "line 1: the column 'text' appears 2 times"),
        ("a.csv", "x,y\n1,a\n", "no header names"),
        ("a.csv", "text;n\na;1,5\nb;\nc;2\nTotal;3,5\n", "line 5: this looks like a row of totals"),
        ("a.csv", "id,y\n1,a\n", "no image or text column among id, y"),
        ("a.csv", "id,text\n", "has no rows"),
        ("a.csv", "text\na\ncafé\n".encode("cp1252"), "line 3: not UTF-8"),
        ("a.txt", "a\nb".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": }', "a.jsonl, line 3: invalid JSON"),
        ("a.jsonl", '{"text": "a"}\n[1]', "line 2: expected a JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.json", '{"images": [\n{"id": 1,}]}', "a.json, line 2: invalid JSON"),
        ("a.json", '{"annotations": [{"id": 1, "image_id": 1}]}', "annotations entry 1: 'caption' is missing"),
        ("a.parquet", b"PAR1 broken", "Cannot read .*a.parquet"),
        ("a.parquet", parquet([{"a": b"1", "b": b"2"}]), "a and b hold bytes"),
        ("a.xlsx", b"PK", "Cannot read a.xlsx"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused_naming_the_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("table", "images", "texts"),
    [
        ("image,text\na.jpg,x\na.jpg,y", ["a.jpg"], ["t.csv:2", "t.csv:3"]),
        ("id,image,text\n1,a.jpg,x\n2,b.jpg,y", ["1", "2"], ["1", "2"]),
        ("id,image,text\n1,a.jpg,x\n1,a.jpg,y", ["1"], ["t.csv:2", "t.csv:3"]),
        ("id,image_id,path,text\n1,7,a.jpg,x\n2,7,a.jpg,y", ["7"], ["1", "2"]),
        ("id,file_name\n1,a.jpg\n2,a.jpg", ["1", "2"], []),
        ("image,text\n,x\na.jpg,y", ["a.jpg"], ["t.csv:2", "t.csv:3"]),
    ],
)
def test_ids_are_the_inputs_own_or_else_names_and_lines(tmp_path, table, images, texts):
    dataset = read(tmp_path, "t.csv", table)
    assert (dataset.images.ids, dataset.texts.ids) == (images, texts)
    assert set(dataset.texts.owners) <= {*images, ""}


def test_named_columns_encodings_prefixes_and_limits(tmp_path):
    table = "Nr;Foto;Text;Preis\n1;a.jpg;é;1,5\n2;a.jpg;b;2\n3;b.jpg;c;3".encode("cp1252")
    dataset = read(
        tmp_path, "t.csv", table, id_column="nr", image_column="Foto", encoding="cp1252", id_prefix="x/", limit=1
    )
    assert (dataset.images.ids, dataset.texts.ids, dataset.texts.owners) == (
        ["x/a.jpg"],
        ["x/1", "x/2"],
        ["x/a.jpg"] * 2,
    )
    assert (dataset.texts.contents, dataset.texts.columns) == (["é", "b"], {"Preis": [1.5, 2.0]})


def test_unquoted_tsv_lines_and_caption_lists(tmp_path):
    assert read(tmp_path, "a.tsv", 'id\ttext\n1\t"Hi" she said\n').texts.contents == ['"Hi" she said']
    lines = read(tmp_path, "a.txt", "text\r\n\r\none, two\u2028three \n").texts
    assert (lines.ids, lines.contents) == (["a.txt:1", "a.txt:3"], ["text", "one, two\u2028three"])
    listed = read(tmp_path, "a.jsonl", '{"id": 4, "image": "a.jpg", "caption": ["x", "y"]}').texts
    assert (listed.ids, listed.contents, listed.owners) == (["4#0", "4#1"], ["x", "y"], ["4", "4"])


def test_coco_is_ordered_by_image_id_then_annotation_id(tmp_path):
    images = [{"id": id_, "file_name": f"{id_}.jpg", "width": 5} for id_ in (10, 9)]
    notes = [{"id": id_, "image_id": image, "caption": f" c{id_}\n"} for id_, image in [(1, 10), (100, 9), (20, 9)]]
    dataset = read(tmp_path, "c.json", json.dumps({"images": images, "annotations": notes}))
    assert (dataset.images.ids, dataset.images.contents) == (["9", "10"], ["9.jpg", "10.jpg"])
    assert (dataset.texts.contents, dataset.texts.owners) == (["c20", "c100", "c1"], ["9", "9", "10"])
    with pytest.raises(InputError, match="--images"):
        locate_images(dataset, tmp_path / "c.json", None)


def test_a_folder_of_images_reads_alike_from_disk_and_from_a_zip(tmp_path):
    image = samples.encoded(samples.picture(0))
    files = {"cats/a.JPG": image, "cats/a.txt": b"one\ntwo\n", "dogs/b [1].png": image, "cats/._a.JPG": b""}
    with zipfile.ZipFile(tmp_path / "p.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(f"p/{name}", data)
        archive.extractall(tmp_path)
    for url in (tmp_path / "p", f"zip://p::{tmp_path}/p.zip"):
        dataset = read_input(url)
        locate_images(dataset, url, None)
        assert (dataset.images.ids, dataset.images.columns) == (
            ["cats/a.JPG", "dogs/b [1].png"],
            {"folder": ["cats", "dogs"]},
        )
        assert (dataset.texts.ids, dataset.texts.contents) == (["cats/a.txt:1", "cats/a.txt:2"], ["one", "two"])
        from layertap.extractor import sources

        assert [sources.fetch(source)[0][0] for source in dataset.images.contents] == [image, image]


def test_translations_come_from_aligned_files_or_columns(tmp_path):
    columns = read(tmp_path, "t.csv", "en,de\ndog,Hund\ncat,Katze", languages=["en", "de"]).texts
    assert columns.columns == {"language": ["en", "de"] * 2, "pair": ["t.csv:2"] * 2 + ["t.csv:3"] * 2}
    (tmp_path / "news.en").write_text("dog\ncat\n")
    (tmp_path / "news.de").write_text("Hund\nKatze")
    files = read_input(tmp_path).texts
    assert sorted(zip(files.columns["pair"], files.contents))[:2] == [("news:1", "Hund"), ("news:1", "dog")]
    (tmp_path / "news.de").write_text("Hund")
    with pytest.raises(InputError, match=r"news\.de has 1, news\.en has 2"):
        read_input(tmp_path)


@pytest.mark.parametrize(
    ("name", "images", "texts"),
    [
        ("flickr8k/captions.txt", 1500, 7500),
        ("flickr8k/captions_coco_format.json", 1500, 7500),
        ("flickr8k/images", 1500, 0),
        ("coco-val2017/captions.json", 150, 750),
        ("sugarcrepe", 1560, 15022),
        ("tatoeba", 0, 16000),
    ],
)
def test_public_data_sets_are_read_whole(shared, name, images, texts):
    dataset = read_input(shared / "data" / name)
    assert (len(dataset.images), len(dataset.texts)) == (images, texts)


CELLS = st.text(st.sampled_from([*'ab ,;"\n\t|é']), min_size=1).filter(str.strip)


@given(st.lists(CELLS, min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_a_csv_writer(tmp_path_factory, texts, delimiter):
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))  # see the next test
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert read(tmp_path_factory.mktemp("csv"), "a.csv", buffer.getvalue()).texts.contents == [t.strip() for t in texts]


@pytest.mark.parametrize(
    ("name", "saved", "texts"),
    [
        ("a.tsv", 'id\ttext\n1\t"Stop\n2\ta cat\n3\tof 27"\n', ['"Stop', "a cat", 'of 27"']),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n', ["two\nlines"]),
        ("a.csv", "sentence,from,to\none,audio,audio\ntwo,image,text\n", ["one", "two"]),
    ],
)
def test_no_row_vanishes_into_a_quote_or_a_false_header(tmp_path, name, saved, texts):
    (tmp_path / name).write_text(saved)
    assert read_input(tmp_path / name).texts.contents == texts


def test_rows_without_an_image_do_not_change_the_other_images_ids(tmp_path):
    (tmp_path / "a.csv").write_text("id,image,text\n1,a.jpg,x\n2,,y\n3,,z\n")
    assert read_input(tmp_path / "a.csv").images.ids == ["1"]
