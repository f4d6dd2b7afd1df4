# Generated from helm/ by deploy/generate.py. Change it in an overlay, as ../example does.
resources:
  - resources.yaml
