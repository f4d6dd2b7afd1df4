"""How each probe and protocol works, as reports state it."""

PROBES = {
    "cosine": "cosine: no fitting. Each side is centred on the mean of the scored pool (its images and first "
    "captions), then compared by cosine.",
    "infonce": "infonce: the published recipe. Each side less its training mean goes through one affine map to 1,024 "
    "dimensions and is L2-normalised. The loss is the mean of the row and column cross-entropies of in-batch cosines "
    "at temperature 0.05; Adam at 0.001, batches of 1,024, 40 epochs, first captions only.",
    "cca": "cca: each side is standardised and whitened by (covariance + r)^-1/2. The leading 1,024 singular vectors "
    "of the whitened cross-covariance are scaled by their singular values to the power p, and the result is "
    "L2-normalised. r (0.3, 1, 3, 10) and p (0.5, 1, 2) are chosen on validation rows.",
    "fused": "fused: one cca on several layers joined, each the best on validation rows in its quarter of the depth. "
    "Each gallery item then loses half of its mean score with its ten nearest training queries (the hub term).",
}
SPLIT = (
    "Distinct photos are shuffled by the seed; the first are held out and the next are validation rows. A photo's "
    "captions go with it. Layers and settings are chosen by the mean reciprocal rank (MRR) of validation rows, over "
    "both directions; heads are then refitted on all rows that are not held out."
)
RANKS = (
    "r1, r5, r10 and median are for image queries against each image's first caption; t2i_ is the reverse. five_ "
    "uses all captions, any of which counts, and is not comparable with the one-caption figures. A tie counts "
    "against the query, also when another image has the identical caption; `ties` counts such queries. shuffled_ "
    "gives each query another image's caption as its answer."
)
INTERVALS = (
    "Intervals are 95% percentile bootstraps over queries (1,000 resamples, the gallery fixed; exact binomial for a "
    "recall of 0 or 1), paired when two results are compared, and not corrected for the number of comparisons. At "
    "chance means that the mean rank is not better than a uniform draw's at p < 0.002."
)
GATE = (
    "The control gate: the reference is the cosine probe at its best layer on validation rows, with the same pooling "
    "(for fused, either pooling). A fitted probe whose best head does not beat it there, or is at chance there, is "
    "void: its rows are kept as a null result, and it cannot be the default head."
)
EXCLUSION = (
    "The head keeps a record of the photos that it was fitted and tuned on. Any photo with the same content hash is "
    "excluded, with its captions; for imported states, so is any with the same id or file name."
)
