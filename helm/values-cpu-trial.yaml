# Every part, with a small model and no GPU.
modelCache:
  size: 2Gi

service:
  replicas: {min: 1, max: 1}
  cpu: 1
  memory: 3Gi
  options:
    search-cache-gb: 0.5

model:
  enabled: true
  gpus: 0
  cpu: 1
  memory: 4Gi
  options:
    search-cache-gb: 0.5

extraction:
  enabled: true
  input: s3://YOUR-BUCKET/photos/captions.csv
  store: trial
  options:
    model: HuggingFaceTB/SmolVLM-256M-Instruct
    limit: 200
  head:
    cpu: 1
    memory: 4Gi
  workers:
    min: 2
    max: 2
    gpus: 0
    cpu: 1
    memory: 4Gi
    sharedMemory: 512Mi

probes:
  enabled: true
  head:
    memory: 4Gi
  workers:
    max: 1
    cpu: 1
    memory: 3Gi
    sharedMemory: 512Mi
