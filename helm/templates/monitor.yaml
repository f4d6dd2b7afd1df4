{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- merge (dict) .labels (include "layertap.labels" (dict "root" $) | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "layertap.labels" (dict "root" $) | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      authorization:
        credentials: {name: {{ $.Values.secrets.service | quote }}, key: LAYERTAP_READ_TOKEN}
{{- end }}
{{- end }}
