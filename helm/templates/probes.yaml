{{- if .Values.probes.enabled }}
{{- $own := dict "root" . "component" "probes" "name" (print .Release.Name "-probes") }}
{{- /* The head forks a server for each client, and gRPC's fork handlers can abort it: ray-project/ray#63202. */}}
{{- $head := dict "env" (list (dict "name" "GRPC_ENABLE_FORK_SUPPORT" "value" "0")) }}
{{- $spec := include "layertap.rayCluster" (dict "root" . "component" "probes" "values" .Values.probes "autoscale" true "head" $head) }}
{{- $name := printf "%s-%s" $own.name (sha256sum $spec | trunc 8) }}
{{ include "layertap.rayObject" (dict "root" . "component" "probes" "name" $name "kind" "RayCluster" "spec" $spec) }}
---
apiVersion: v1
kind: Service
metadata: {{- include "layertap.metadata" $own | nindent 2 }}
spec:
  selector: {{- include "layertap.labels" $own | nindent 4 }}
    ray.io/node-type: head
  ports:
    - {name: client, port: 10001}
{{- $peers := list }}
{{- range list "service" "model" }}
{{- $labels := include "layertap.labels" (dict "root" $ "component" .) | fromYaml }}
{{- $peers = append $peers (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- include "layertap.rayPolicy" (set (set $own "peers" $peers) "port" 10001) }}
{{- end }}
