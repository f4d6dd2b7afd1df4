"""Saved probes: which a store has, and using one. Needs only NumPy."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from ...store.artefacts import Artefacts
from ...store.errors import InputError, NotFoundError
from ...store.reader import Store
from ...store.recipe import Recipe
from ...store.shards import States
from ..arguments import StoreLike, Url, artefacts_of, as_store
from ..formats import FORMAT_VERSION, arrays_of, damaged, decode
from ..reports.shelf import list_reports, load_report

KIND = "probes"
PROBES = ("linear", "mlp")


@dataclass(frozen=True)
class Run:
    """What the probes of one run share. The lists are over its rows: fit, then validation, then test."""

    recipe: Recipe
    label: str
    on: str
    pooling: str
    classes: list[str]
    """Empty for numbers."""
    rows: list[int]
    targets: list[Any]
    groups: list[int]
    fitted: int
    validated: int
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class ProbeInfo:
    name: str
    """Such as `upos-linear-L12@3f2a…`. A name always means the same weights."""
    label: str
    on: str
    pooling: str
    layer: int
    probe: str
    score: float
    validation_loss: float
    verdict: str
    informative: bool
    """Whether it beat the baseline, shuffled labels and any named confound."""
    report: str

    @property
    def run(self) -> str:
        """The same for probes that were fitted on the same rows and labels."""
        return self.name.rpartition("@")[2]


@dataclass(frozen=True)
class Probe:
    """Affine maps of `states - mean`, with a ReLU between them."""

    info: ProbeInfo
    run: Run
    mean: States
    maps: list[tuple[States, States]]

    def outputs(self, states: States) -> States:
        """(row, dim) to (row, class) logits, or to (row, 1) numbers in the label's own units."""
        values = np.asarray(states, np.float32)
        if values.ndim != 2 or values.shape[1] != len(self.mean) or not np.isfinite(values).all():
            raise InputError(f"This probe takes rows of {len(self.mean)} finite values, not {values.shape}.")
        values = values - self.mean
        for depth, (weight, bias) in enumerate(self.maps):
            values = (np.maximum(values, 0) if depth else values) @ weight.T + bias
        return values


def save_probe(artefacts: Artefacts, name: str, mean: States, maps: list[tuple[Any, Any]]) -> None:
    arrays = {
        f"{part}{depth}": value for depth, pair in enumerate(maps) for part, value in zip(("weight", "bias"), pair)
    }
    artefacts.save(KIND, file_of(name), safetensors.numpy.save(arrays | {"mean": mean}))


def save_run(artefacts: Artefacts, digest: str, run: Run) -> None:
    artefacts.save(KIND, f"{digest}.json", msgspec.json.encode(run))


def file_of(name: str) -> str:
    return f"{name}.safetensors"


def list_probes(store: StoreLike, *, out: Url | None = None) -> list[ProbeInfo]:
    """The saved probes, the newest run's first."""
    store = as_store(store)
    found: dict[str, ProbeInfo] = {}
    for listed in list_reports(store, kind="probe", out=out):
        report = load_report(store, listed.name, out=out)
        about = {name: report.settings[name] for name in ("label", "on", "pooling")}
        for row in report.rows:
            scores = {name: row[name] for name in ("layer", "probe", "score", "validation_loss", "verdict")}
            info = ProbeInfo(row["name"], **about, **scores, informative=row["informative"], report=report.name)
            found.setdefault(info.name, info)
    return list(found.values())


def resolve_probe(
    store: Store, listed: list[ProbeInfo], label: str | None, probe: str, layer: int | None, on: str | None
) -> ProbeInfo:
    """A probe by its name; or of the newest run that fits, the `linear` or `mlp` that is best on validation rows."""
    fitting = [
        info
        for info in listed
        if probe in (info.probe, info.name)
        and layer in (None, info.layer)
        and on in (None, info.on)
        and (label or info.label).casefold() == info.label.casefold()
    ]
    if not fitting:
        asked = f"probe {probe!r}" + (f" of {label!r}" if label else "") + (f" on {on}" if on else "")
        known = ", ".join(dict.fromkeys(f"{info.label} on {info.on}" for info in listed))
        advice = f"It has probes of {known}: see `layertap probes`" if listed else "`layertap probe` fits them"
        raise NotFoundError(f"{store.name} has no {asked}{'' if layer is None else f' at layer {layer}'}. {advice}.")
    return min((info for info in fitting if info.run == fitting[0].run), key=lambda info: info.validation_loss)


def load_probe(
    store: StoreLike,
    label: str | None = None,
    *,
    probe: str = "linear",
    layer: int | None = None,
    on: str | None = None,
    out: Url | None = None,
) -> Probe:
    """A saved probe. `probe` is `linear`, `mlp` or a full name; by default the label is the last one probed."""
    store = as_store(store)
    info = resolve_probe(store, list_probes(store, out=out), label, probe, layer, on)
    return open_probes(artefacts_of(store, out), [info])[0]


def open_probes(artefacts: Artefacts, of_one_run: list[ProbeInfo]) -> list[Probe]:
    record, probes = f"{of_one_run[0].run}.json", []
    run = decode(artefacts.load(KIND, record), Run, artefacts.url(KIND, record))
    for info in of_one_run:
        place = artefacts.url(KIND, file_of(info.name))
        arrays = arrays_of(artefacts.load(KIND, file_of(info.name)), place)
        try:
            maps = [(arrays[f"weight{depth}"], arrays[f"bias{depth}"]) for depth in range(1 + (info.probe == "mlp"))]
            probes.append(Probe(info, run, arrays["mean"], maps))
        except KeyError as error:
            raise damaged(place, error) from None
    return probes
