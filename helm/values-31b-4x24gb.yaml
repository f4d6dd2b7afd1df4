# Gemma 4 31B on one node with four 24 GB cards, as a pipeline of stages.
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
    max: 1 # each further node is another replica
    gpus: 4
    cpu: 32
    memory: 128Gi
    sharedMemory: 16Gi
    # nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}

probes:
  enabled: true

model:
  enabled: false # it keeps four cards for as long as it is installed
  gpus: 4
  cpu: 16
  memory: 128Gi
