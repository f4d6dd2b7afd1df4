# Gemma 4 31B on 80 GB cards: each card holds the whole model. Starts on one card and grows to eight.
modelCache:
  size: 80Gi

extraction:
  enabled: true
  input: s3://YOUR-BUCKET/shards/*.tar
  store: photos
  options:
    model: google/gemma-4-31B-it
  workers:
    min: 1
    max: 8
    gpus: 1
    cpu: 8
    memory: 96Gi
    # nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}

probes:
  enabled: true

model:
  enabled: false # it keeps a card for as long as it is installed
  gpus: 1
  cpu: 8
  memory: 96Gi
