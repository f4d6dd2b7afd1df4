# Copy this folder, and put in your registry, bucket and command.
namespace: layertap
resources:
  - ../service # or ../service-with-probes
  - ../extraction
images:
  - {name: layertap, newName: registry.example.com/layertap}
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: "s3://YOUR-BUCKET/stores"}
  - path: command.yaml
