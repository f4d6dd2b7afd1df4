apiVersion: v1
kind: ConfigMap
metadata:
  name: layertap-job-extract
data:
  extract.sh: |
    set -e
    echo $$ > ~/driver.pid
    # The job starts on one GPU, and asks for the rest here.
    python -c 'import ray, ray.autoscaler.sdk as sdk; ray.init(); sdk.request_resources(bundles=[{"GPU": 1}] * 8)'
    exec layertap extract 's3://YOUR-BUCKET/shards/*.tar' \
      --model google/gemma-4-31B-it --layers 12,20,47 --store s3://YOUR-BUCKET/stores/photos.zarr
