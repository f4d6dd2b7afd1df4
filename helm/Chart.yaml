apiVersion: v2
name: layertap
description: Extract every layer's pooled states of a frozen model into a bucket, and serve them
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
