"""Requests and replies, as the OpenAPI document shows them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ...probes.nearest.searcher import MAX_K
from .settings import MAX_ENCODE, MAX_FILTERS, MAX_IDS, MAX_TEXT_CHARACTERS

Side = Literal["images", "texts"]
CollectionName = Literal["images", "texts", "words"]
Pooling = Literal["mean", "last"]
Layer = Annotated[int, Field(ge=0, le=1024, description="0 is the embeddings, L the output of block L.")]
Layers = Annotated[list[Layer], Field(min_length=1, max_length=1025)]
Id = Annotated[str, Field(max_length=4096)]
Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARACTERS)]
Photo = Annotated[str, Field(min_length=1, description="An image file's bytes in base64. Never a URL or a path.")]
HeadName = Annotated[
    str,
    Field(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9.@_-]{0,199}$",
        description="A name or id from …/heads, or a probe (cosine, cca, infonce) for its best head.",
    ),
]
Name = Annotated[str, Field(min_length=1, max_length=255)]
Cell = bool | int | float | Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def examples(*values: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": list(values)})


class Range(Strict):
    min: float | None = None
    max: float | None = None


class FeatureRequest(Strict):
    model_config = examples({"ids": ["red-circle-on-black.png"], "layer": [4, 20]})
    ids: Annotated[list[Id], Field(min_length=1, max_length=MAX_IDS)]
    layer: Layer | Layers | None = Field(None, description="One, several, or by default all of the store's.")
    pooling: Pooling | None = Field(None, description="By default mean.")
    head: HeadName | None = Field(None, description="Give this head's embeddings; `default` is the store's best.")


class Vectors(BaseModel):
    ids: list[str]
    layer: int | list[int] | None
    pooling: str | None
    head: str | None = None
    vectors: list[list[float]] | list[list[list[float]]] = Field(
        description="(row, dim) for one layer or a head; (layer, row, dim) when `layer` is a list."
    )


class EncodeRequest(Strict):
    model_config = examples({"texts": ["a red circle"], "layer": 20, "pooling": "last"})
    texts: Annotated[list[Text], Field(min_length=1, max_length=MAX_ENCODE)] | None = None
    images: Annotated[list[Photo], Field(min_length=1, max_length=MAX_ENCODE)] | None = None
    text: Text | None = None
    image: Photo | None = None
    layer: Layer | Layers | None = Field(None, description="One, several, or by default all of the store's.")
    pooling: Pooling = "mean"


class SearchRequest(Strict):
    model_config = examples(
        {"id": "red-circle-on-black.png", "from": "images", "in": "texts", "k": 5},
        {"text": "a red circle", "head": "cosine", "layer": 20, "where": {"background": ["white", "grey"]}},
    )
    id: Id | None = None
    text: Text | None = None
    image: Photo | None = None
    vector: Annotated[list[float], Field(max_length=2**20)] | None = Field(
        None, description="Raw states of the `from` side: the head's `inputs`, joined in their order."
    )
    source: Side | None = Field(None, alias="from", description="Where the query is from; usually implied.")
    gallery: Side | None = Field(None, alias="in", description="By default the other collection.")
    head: HeadName | None = Field(None, description="By default the store's best; with only `layer`, cosine.")
    layer: Layer | None = None
    pooling: Pooling | None = Field(None, description="The texts' pooling.")
    k: int = Field(10, ge=1, le=MAX_K)
    where: Annotated[
        dict[Name, Cell | Annotated[list[Cell], Field(max_length=MAX_IDS)] | Range], Field(max_length=MAX_FILTERS)
    ] = Field({}, description="By column: a value, allowed values, or a range. A filtered search is always exact.")
    exact: bool = Field(False, description="Do not use the index.")


class Page(BaseModel):
    total: int
    offset: int
    rows: list[dict[str, Any]]


class StoreEntry(BaseModel):
    name: str
    model: str
    layers: list[int]
    rows: dict[str, int]


class Stores(BaseModel):
    stores: list[StoreEntry]
    model_loaded: bool = Field(description="Whether new texts and photos can be encoded.")
    may_write: bool = Field(description="Whether this caller can start and cancel jobs.")
