{{- if not (regexMatch "^[a-z][-a-z0-9]{0,29}$" .Release.Name) }}
{{- fail "KubeRay limits the release's name to 30 letters, digits and hyphens, starting with a letter." }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "layertap.metadata" (dict "root" . "name" .Release.Name) | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
