"""The baseline: FastAPI on stock zarr and a flat faiss index. `python -m benchmarks.plain_service STORE PORT`."""

import io
import sys
from functools import cache

import faiss
import numpy as np
import uvicorn
import zarr
from fastapi import FastAPI, Response
from pydantic import BaseModel

zarr.config.set({"async.concurrency": 64})
group = zarr.open_group(sys.argv[1], mode="r")["images"]
states, ids = group["mean"], group["id"][:].tolist()
rows = {id_: row for row, id_ in enumerate(ids)}
app = FastAPI()


class Lookup(BaseModel):
    ids: list[str]
    layer: int


class Search(BaseModel):
    vector: list[float]
    layer: int
    k: int


@cache
def flat_index(layer):
    vectors = states[layer]
    vectors -= (mean := vectors.mean(0, dtype=np.float64).astype(np.float32))
    faiss.normalize_L2(vectors)
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return index, mean


@app.get("/readyz")
def ready():
    return {}


@app.post("/v1/stores/{store}/images/features")
def features(store: str, asked: Lookup):
    np.save(buffer := io.BytesIO(), states.oindex[asked.layer, [rows[id_] for id_ in asked.ids], :])
    return Response(buffer.getvalue(), media_type="application/x-npy")


@app.post("/v1/stores/{store}/search")
def search(store: str, asked: Search):
    index, mean = flat_index(asked.layer)
    faiss.omp_set_num_threads(1)  # requests already run side by side, and the setting is per thread
    faiss.normalize_L2(query := np.array([asked.vector], np.float32) - mean)
    scores, found = index.search(query, asked.k)
    return {"results": [{"id": ids[row], "score": score} for row, score in zip(found[0], scores[0].tolist())]}


uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
