{{- if .Values.model.enabled }}
{{- /* An old pod goes before its successor comes, which may need its GPUs, and then may download for a long time. */}}
{{- $strategy := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" 0 "maxUnavailable" 1) }}
{{- $spec := dict "replicas" .Values.model.replicas "strategy" $strategy "progressDeadlineSeconds" 3600 }}
{{ include "layertap.serving" (dict "root" . "component" "model" "name" (print .Release.Name "-model") "values" .Values.model "spec" $spec) }}
{{- end }}
