{{- if .Values.extraction.enabled }}
{{- $name := include "layertap.extractName" . }}
{{- $spec := include "layertap.extractSpec" (dict "root" . "script" $name) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "layertap.metadata" (dict "root" . "component" "extraction" "name" $name) | nindent 2 }}
data:
  extract.sh: {{ print (include "layertap.extractScript" .) "\n" | toJson }}
---
{{ include "layertap.rayObject" (dict "root" . "component" "extraction" "name" $name "kind" "RayJob" "spec" $spec) }}
{{- $operator := dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "kuberay-operator")) }}
{{- $_ := set $operator "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.ray.operatorNamespace)) }}
{{- include "layertap.rayPolicy" (dict "root" . "component" "extraction" "name" (print .Release.Name "-extract") "peers" (list $operator) "port" 8265) }}
{{- end }}
