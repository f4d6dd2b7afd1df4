"""Folders of images with their caption files, and of line-aligned translations."""

import posixpath
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from ...store.errors import InputError
from .dataset import Dataset, Options
from .files import Place

# HEIC is listed although it cannot be decoded, so that such photos are reported instead of passed over.
_IMAGE = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|p[pgb]m|jp2|hei[cf])$", re.IGNORECASE)
_CODE = r"(?P<language>[a-z]{2,3}(?:[_-][A-Za-z]{2,4})?)"
_TRANSLATION = [
    re.compile(rf"(?P<corpus>.+)\.{_CODE}\.txt"),  # news.de.txt
    re.compile(rf"(?P<folder>(?:.*/)?){_CODE}\.(?P<corpus>txt|dev|devtest)"),  # de.txt, deu_Latn.dev
    re.compile(rf"(?P<corpus>.+)\.(?!(?:txt|md|csv|tsv|gz|zip|npz|npy|py|log|xml|pdf)$){_CODE}"),  # news.de
]


def is_image(name: str) -> bool:
    return bool(_IMAGE.search(name))


def read_images(place: Place, names: list[str], options: Options) -> Dataset:
    """`cat.txt` beside `cat.jpg` holds its captions, one a line. A subfolder's name is kept as the column `folder`."""
    dataset, images = Dataset(), [name for name in names if is_image(name)]
    unused = {name.lower(): name for name in names if name.lower().endswith(".txt")}
    nested = any("/" in name for name in images)
    captioned = []
    for name in images:
        cells = {"folder": posixpath.dirname(name)} if nested else {}
        dataset.images.add(name, name, **cells)
        if file := unused.pop(f"{posixpath.splitext(name)[0]}.txt".lower(), None) or unused.pop(
            f"{name}.txt".lower(), None
        ):
            captioned.append((name, file, cells))
    with ThreadPoolExecutor(16) as pool:
        contents = pool.map(lambda entry: Place(place.child(entry[1])).lines(options.encoding), captioned)
        for (name, file, cells), lines in zip(captioned, contents):
            for number, text in [(n, line.strip()) for n, line in enumerate(lines, 1) if line.strip()] or [(1, "")]:
                dataset.texts.add(f"{file}:{number}", text, name, **cells)
    tables = [name for name in names if re.search(r"\.(csv|tsv|jsonl?|parquet)$", name)] + list(unused.values())
    if tables and not captioned:
        dataset.notes.append(f"Only images were read. If {tables[0]} holds their captions, give it as the input.")
    return dataset


def aligned_files(names: list[str]) -> dict[str, dict[str, str]]:
    """By corpus and then language, where a corpus has two languages or more."""
    corpora: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if match := next(filter(None, (pattern.fullmatch(name) for pattern in _TRANSLATION)), None):
            corpora[match.groupdict().get("folder", "") + match["corpus"]][match["language"]] = name
    return {corpus: files for corpus, files in corpora.items() if len(files) > 1}


def read_translations(place: Place, names: list[str], options: Options) -> Dataset:
    """Line n of each of a corpus's files is one sentence. The limit applies to each corpus."""
    dataset, corpora = Dataset(limited=True), aligned_files(names)
    available = sorted({language for files in corpora.values() for language in files})
    if unknown := [language for language in options.languages if language not in available]:
        raise InputError(f"{place} has no files for {unknown[0]!r}; it has {', '.join(available)}.")
    for corpus, files in corpora.items():
        files = {code: name for code, name in files.items() if not options.languages or code in options.languages}
        if len(files) < 2:
            continue
        texts = {code: [t.strip() for t in Place(place.child(n)).lines(options.encoding)] for code, n in files.items()}
        for lines in texts.values():
            while lines and not lines[-1]:
                lines.pop()
        if len({len(lines) for lines in texts.values()}) > 1:
            counts = ", ".join(f"{files[code]} has {len(lines)}" for code, lines in texts.items())
            raise InputError(f"Aligned files need equal numbers of lines, but {counts}.")
        for code, lines in texts.items():
            for number, text in enumerate(lines[: options.limit], 1):
                if any(others[number - 1] for others in texts.values()):
                    dataset.texts.add(f"{files[code]}:{number}", text, language=code, pair=f"{corpus}:{number}")
    return dataset
