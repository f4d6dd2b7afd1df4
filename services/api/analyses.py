"""The jobs that can be asked for. Other stores and heads are named, never given as URLs."""

from typing import Annotated, Literal

from pydantic import Field

from .schemas import Cell, CollectionName, HeadName, Id, Layer, Layers, Name, Pooling, Side, Strict, Text, examples

Count = Annotated[int, Field(ge=1, le=10**8)]
Sizes = Annotated[list[Count], Field(min_length=1, max_length=64)]
Fitted = Annotated[list[Literal["infonce", "cca"]], Field(min_length=1, max_length=2)]


class _Seeded(Strict):
    seed: int = Field(0, ge=0, lt=2**32)


class _ByLayer(_Seeded):
    layers: Layers | None = None
    poolings: Annotated[list[Pooling], Field(min_length=1, max_length=2)] | None = None


class _OneHead(Strict):
    head: HeadName | None = None
    layer: Layer | None = None
    pooling: Pooling | None = None


class Profile(_ByLayer):
    model_config = examples({"analysis": "profile", "layers": [4, 12, 20], "probes": ["cca"]})
    analysis: Literal["profile"]
    holdout: Count | None = None
    validation: Count | None = None
    probes: Annotated[list[Literal["cosine", "infonce", "cca", "fused"]], Field(min_length=1, max_length=4)] | None = (
        None
    )
    captions: Literal["all", "first"] = "all"


class Scaling(_ByLayer):
    analysis: Literal["scaling"]
    sizes: Sizes | None = None
    seeds: int = Field(3, ge=1, le=100)
    reference: Layer | None = None
    probes: Fitted | None = None
    holdout: Count | None = None


class SugarCrepe(_ByLayer):
    analysis: Literal["sugarcrepe"]
    train: Name | None = Field(None, description="The name of another served store.")
    head: HeadName | None = None
    probes: Fitted | None = None


class Crosslingual(_ByLayer):
    analysis: Literal["crosslingual"]
    pairs: Count | None = None
    query_language: Name | None = None
    languages: Annotated[list[Name], Field(min_length=1, max_length=1000)] | None = None


class Capacity(_Seeded, _OneHead):
    analysis: Literal["capacity"]
    sizes: Sizes | None = None
    queries: Count | None = None
    layers: Layers | None = None


class Evaluate(_Seeded):
    analysis: Literal["evaluate"]
    head: HeadName | None = None
    holdout: Count | None = None


class Compare(Strict):
    analysis: Literal["compare"]
    stores: Annotated[list[Name], Field(min_length=1, max_length=64, description="The other served stores' names.")]


class BuildIndex(_OneHead):
    analysis: Literal["index"]
    collection: Side | None = None


class Probe(_Seeded):
    model_config = examples({"analysis": "probe", "label": "background", "on": "images"})
    analysis: Literal["probe"]
    label: Name
    labels: dict[Id, Cell | None] | str | None = Field(
        None, description="Each id's label, or the text of a CSV, TSV or JSON Lines file. Never a URL or a path."
    )
    id_column: Name | None = None
    on: CollectionName | None = None
    pooling: Pooling | None = None
    task: Literal["classes", "numbers"] | None = None
    layers: Layers | None = None
    probes: Annotated[list[Literal["linear", "mlp"]], Field(min_length=1, max_length=2)] | None = None
    group: Name | None = None
    split: Name | None = None
    holdout: float | None = Field(None, ge=0.05, le=0.9)
    limit: Count | None = None
    confound: Name | None = None
    control: Name | None = Field(None, description="The name of a served store from random weights.")


class Intervene(_Seeded):
    model_config = examples({"analysis": "intervene", "label": "number", "tokens": ["is", "are"]})
    analysis: Literal["intervene"]
    label: Name | None = None
    layers: Layers | Literal["all"] | None = None
    on: Literal["texts", "words"] | None = Field(None, description="The service does not read images' files.")
    probe: Name | None = None
    method: Literal["leace", "project", "push"] | None = None
    toward: Text | None = None
    strength: float | None = Field(None, ge=-100, le=100)
    tokens: Annotated[list[Name], Field(min_length=2, max_length=2)] | None = None
    prompt: Text | None = None
    at: Literal["word", "end"] | None = None
    limit: int | None = Field(None, ge=10, le=100_000)
    draws: int | None = Field(None, ge=1, le=999)


JobRequest = (
    Probe | Intervene | Profile | Scaling | SugarCrepe | Crosslingual | Capacity | Evaluate | Compare | BuildIndex
)
