{{/*
A RayCluster's spec. Takes `root`, `component`, `values` (with `head` and `workers`), `autoscale`, and the further
arguments of layertap.pod: `both` for all pods and `head` for the head. KubeRay adds the commands, the probes and
Ray's token.
*/}}
{{- define "layertap.rayCluster" -}}
{{- $workers := .values.workers }}
{{- if gt (int $workers.min) (int $workers.max) }}
  {{- fail (printf "%s.workers.min is above its max." .component) }}
{{- end }}
{{- $both := merge (dict "root" .root "component" .component "storage" true) (.both | default dict) }}
{{- /* Only the autoscaler, which runs in the head's pod, talks to Kubernetes. */}}
{{- $pod := dict "automountServiceAccountToken" .autoscale "terminationGracePeriodSeconds" 60 }}
{{- $head := dict "name" "head" "size" .values.head "pod" $pod }}
{{- $worker := dict "name" "worker" "size" $workers }}
{{- range $name, $value := $both }}
  {{- $_ := set $head $name $value }}
  {{- $_ := set $worker $name $value }}
{{- end -}}
rayVersion: {{ .root.Values.ray.version | quote }}
authOptions: {mode: token, secretName: {{ .root.Values.secrets.ray | quote }}}
{{- if .autoscale }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  {{- with .values.idleSeconds }}
  idleTimeoutSeconds: {{ int . }}
  {{- end }}
  imagePullPolicy: {{ .root.Values.image.pullPolicy }}
  securityContext: {{- include "layertap.containerSecurity" . | nindent 4 }}
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {cpu: 500m, memory: 512Mi}
{{- end }}
headGroupSpec:
  rayStartParams: {num-cpus: "0"}
  template: {{- include "layertap.pod" (merge $head (.head | default dict)) | nindent 4 }}
workerGroupSpecs:
  - groupName: workers
    replicas: {{ int $workers.min }}
    minReplicas: {{ int $workers.min }}
    maxReplicas: {{ int $workers.max }}
    rayStartParams: {}
    template: {{- include "layertap.pod" $worker | nindent 6 }}
{{- end }}

{{/*
A Ray object whose name ends in a hash of its spec, so that one which exists is already right. Its live spec is
kept: KubeRay and the autoscaler rewrite the worker groups, and server-side apply would call that a conflict.
*/}}
{{- define "layertap.rayObject" -}}
apiVersion: ray.io/v1
kind: {{ .kind }}
metadata: {{- include "layertap.metadata" . | nindent 2 }}
{{- with lookup "ray.io/v1" .kind .root.Release.Namespace .name }}
spec: {{- toYaml .spec | nindent 2 }}
{{- else }}
spec: {{- .spec | nindent 2 }}
{{- end }}
{{- end }}

{{/* Pods of one Ray cluster reach each other, and `peers` reach `port`. Nothing else comes in. */}}
{{- define "layertap.rayPolicy" -}}
{{- if .root.Values.ray.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "layertap.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "layertap.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "layertap.labels" . | nindent 14 }}
    - from: {{ toJson .peers }}
      ports:
        - port: {{ .port }}
{{- end }}
{{- end }}
