{{- if .Values.service.enabled }}
{{- $own := dict "root" . "component" "service" "name" .Release.Name "values" .Values.service }}
{{- $min := int .Values.service.replicas.min }}
{{- $max := int .Values.service.replicas.max }}
{{- if gt $min $max }}
{{- fail "service.replicas.min is above its max." }}
{{- end }}
{{ include "layertap.serving" (set $own "spec" (eq $min $max | ternary (dict "replicas" $min) dict)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "layertap.metadata" $own | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "layertap.labels" $own | nindent 6 }}
{{- if lt $min $max }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "layertap.metadata" $own | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $own.name | quote }}}
  minReplicas: {{ $min }}
  maxReplicas: {{ $max }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .Values.service.targetCpuPercent }}}
{{- end }}
{{- end }}
