{{- define "layertap.servingEnv" -}}
{{ include "layertap.fromSecret" (dict "name" "LAYERTAP_TOKEN" "secret" .Values.secrets.service "required" true) }}
{{ include "layertap.fromSecret" (dict "name" "LAYERTAP_READ_TOKEN" "secret" .Values.secrets.service "required" .Values.serviceMonitor.enabled) }}
{{- if .Values.probes.enabled }}
{{- /* Ray Client: only a Ray node can attach to the head's own port, and this pod is not one. */}}
- {name: RAY_ADDRESS, value: "ray://{{ .Release.Name }}-probes:10001"}
- {name: RAY_AUTH_MODE, value: token}
{{ include "layertap.fromSecret" (dict "name" "RAY_AUTH_TOKEN" "key" "auth_token" "secret" .Values.secrets.ray "required" true) }}
{{- end }}
{{- end }}

{{- define "layertap.servingContainer" -}}
{{- $args := list "serve" .root.Values.stores "--host=0.0.0.0" "--port=8000" }}
{{- if eq .component "model" }}
  {{- $args = append $args "--load-model" }}
{{- end -}}
command: [layertap]
args: {{ concat $args (include "layertap.flags" .values.options | fromJsonArray) | toJson }}
ports:
  - {name: http, containerPort: 8000}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
{{- /* Requests keep arriving until every node has heard that the pod is going. */}}
lifecycle:
  preStop:
    sleep: {seconds: 5}
{{- end }}

{{/* A Deployment of `layertap serve` and its Service. Takes `root`, `component`, `name`, `values`, and `spec`: more of the Deployment's. */}}
{{- define "layertap.serving" -}}
{{- $labels := include "layertap.labels" . }}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" (fromYaml $labels)) }}
{{- $pod := dict "root" .root "component" .component "name" "layertap" "size" .values "cuda" .values.gpus "storage" true "models" (eq .component "model") }}
{{- $_ := set $pod "env" (include "layertap.servingEnv" .root | fromYamlArray) }}
{{- $_ := set $pod "container" (include "layertap.servingContainer" . | fromYaml) }}
{{- $_ := set $pod "pod" (dict "terminationGracePeriodSeconds" 50 "topologySpreadConstraints" (list $spread)) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "layertap.metadata" . | nindent 2 }}
spec:
  {{- with .spec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "layertap.pod" $pod | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "layertap.metadata" . | nindent 2 }}
spec:
  type: {{ .root.Values.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
