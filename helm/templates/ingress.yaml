{{- with .Values.ingress }}
{{- if .enabled }}
{{- $backends := dict }}
{{- if and .host $.Values.service.enabled }}
  {{- $_ := set $backends .host $.Release.Name }}
{{- end }}
{{- if and .modelHost $.Values.model.enabled }}
  {{- $_ := set $backends .modelHost (print $.Release.Name "-model") }}
{{- end }}
{{- if or (not $backends) (ne (len $backends) (list .host .modelHost | compact | len)) }}
  {{- fail "Set ingress.host (needs service.enabled), ingress.modelHost (needs model.enabled), or both to different names." }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "layertap.metadata" (dict "root" $ "name" $.Release.Name) | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - {secretName: {{ . | quote }}, hosts: {{ keys $backends | sortAlpha | toJson }}}
  {{- end }}
  rules:
    {{- range $host, $service := $backends }}
    - host: {{ $host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $service | quote }}, port: {name: http}}
    {{- end }}
{{- end }}
{{- end }}
