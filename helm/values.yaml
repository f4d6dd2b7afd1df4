# The defaults install the query service alone, which needs no KubeRay. docs/deployment.md is the guide.
#
# Each kind of pod takes `cpu` (whole cores) and `memory`, which are both its request and its limit, and
# `nodeSelector`, `tolerations` and `affinity`.

# The prefix that holds the stores. The service serves all of them.
stores: s3://YOUR-BUCKET/stores

image:
  repository: layertap
  cpuTag: 0.1.0-cpu
  cudaTag: 0.1.0-cuda
  pullPolicy: IfNotPresent
  pullSecrets: []

# Names of Secrets that you create. They can all be the same one.
secrets:
  service: layertap # LAYERTAP_TOKEN, and optionally LAYERTAP_READ_TOKEN
  ray: layertap # auth_token
  s3: layertap # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; leave them out to use workload identity
  hub: layertap # HF_TOKEN, for gated models

s3:
  endpoint: "" # for a server other than AWS
  region: ""

# Every pod runs as one service account, named after the release.
serviceAccount:
  annotations: {}

# Mounted at /models in the pods that read a model's files.
modelCache:
  claim: "" # a ReadWriteMany PersistentVolumeClaim; without one, each pod downloads its own copy
  size: 10Gi # the node's disk that such a copy takes
  offline: false # never contact the hub

# More variables for every pod that runs layertap, such as HF_ENDPOINT or HTTPS_PROXY.
env: {}

service:
  enabled: true
  type: ClusterIP
  replicas: {min: 2, max: 6} # equal numbers turn the autoscaler off
  targetCpuPercent: 70
  cpu: 2
  memory: 12Gi # the two caches, and any job that runs in the pod
  options: # of `layertap serve`
    lookup-cache-gb: 0.5
    search-cache-gb: 6
    job-workers: 1

# A second service that also loads the model, for new texts and photos, the lens, the verbalizer and interventions.
model:
  enabled: false
  replicas: 1
  gpus: 1 # the model is spread over them
  cpu: 4
  memory: 32Gi
  options: # of `layertap serve`
    job-workers: 0

ingress:
  enabled: false
  className: ""
  annotations: {} # requests can be as large as 32 MiB
  host: ""
  modelHost: ""
  tlsSecret: "" # without it, tokens cross the network in the clear

# Needs the Prometheus operator, and LAYERTAP_READ_TOKEN in the service's Secret.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Any change here, or to the image, makes a new RayJob, which computes whatever the store lacks.
extraction:
  enabled: false
  input: ""
  store: "" # a name: the store is STORES/NAME.zarr
  options: {} # of `layertap extract`, such as {model: ..., layers: "4,12,20"}
  run: 1 # change it to run again with the same values
  retries: 6
  head: # the driver: it holds the rows' ids and texts. Keep it off preemptible nodes
    cpu: 2
    memory: 12Gi
  workers:
    min: 1 # the job starts when this many run, so they must hold the model
    max: 1 # the rest join as Kubernetes finds nodes for them
    gpus: 1
    cpu: 8
    memory: 64Gi
    sharedMemory: 8Gi # counts against `memory`

# A CPU Ray cluster over which the service's jobs spread their layers.
probes:
  enabled: false
  idleSeconds: 300
  head:
    cpu: 1
    memory: 6Gi
  workers:
    min: 0
    max: 4
    cpu: 4
    memory: 24Gi
    sharedMemory: 2Gi

ray:
  version: 2.61.0 # the image's
  networkPolicy: true
  operatorNamespace: ray-system # KubeRay's operator must reach the extraction's head
