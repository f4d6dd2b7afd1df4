# A laptop's stack: MinIO, the service, and the command line. See docs/deployment.md.
name: layertap

x-layertap: &layertap
  build: {context: .., dockerfile: deploy/Dockerfile}
  environment:
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: layertap
    AWS_SECRET_ACCESS_KEY: &password ${MINIO_ROOT_PASSWORD:?set it to 8 or more characters}
    LAYERTAP_TOKEN: ${LAYERTAP_TOKEN:?set it to a long random string}
    HF_TOKEN:
  shm_size: 2gb
  init: true
  depends_on:
    minio: {condition: service_healthy}

services:
  minio:
    # MinIO has stopped publishing images. This is the build that layertap's tests use.
    build:
      dockerfile_inline: |
        FROM mambaorg/micromamba:2
        RUN micromamba install --yes --name base --channel conda-forge minio-server && mkdir -p /home/mambauser/data/layertap
    command: [minio, server, /home/mambauser/data, --address=0.0.0.0:9000]
    environment:
      MINIO_ROOT_USER: layertap
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["bucket:/home/mambauser/data"]
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9000"]
      interval: 2s
      retries: 30

  service:
    <<: *layertap
    command: [serve, "s3://layertap", --host=0.0.0.0, --port=8000, --load-model, --search-cache-gb=1]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models"]
    stop_grace_period: 30s

  # docker compose run --rm layertap extract /data/captions.csv --model NAME --store s3://layertap/NAME.zarr
  layertap:
    <<: *layertap
    profiles: [tools]
    volumes: ["models:/models", "${DATA:-.}:/data:ro"]

volumes:
  bucket:
  models:
