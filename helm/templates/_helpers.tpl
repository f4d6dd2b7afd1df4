{{/* Ray pods keep KubeRay's own app.kubernetes.io/name, which its Services select by. */}}
{{- define "layertap.labels" -}}
app.kubernetes.io/part-of: layertap
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "layertap.metadata" -}}
name: {{ .name | quote }}
labels: {{- include "layertap.labels" . | nindent 2 }}
{{- end }}

{{/* A map of options as a JSON list of flags. toJson keeps 1000000 from becoming 1e+06. */}}
{{- define "layertap.flags" -}}
{{- $flags := list }}
{{- range $name, $given := . }}
  {{- range $value := kindIs "slice" $given | ternary $given (list $given) }}
    {{- if kindIs "bool" $value }}
      {{- $flags = append $flags (printf "--%s%s" (ternary "" "no-" $value) $name) }}
    {{- else }}
      {{- $flags = append $flags (printf "--%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value))) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{- define "layertap.fromSecret" -}}
- name: {{ .name }}
  valueFrom:
    secretKeyRef: {name: {{ .secret | quote }}, key: {{ .key | default .name }}, optional: {{ not .required }}}
{{- end }}

{{- define "layertap.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/*
A pod template with one container. Takes `root`, `component`, `name` and `size` (a pod's values), and optionally:
  cuda       use the CUDA image
  storage    give it the bucket's settings and keys
  models     give it /models and the hub's token
  script     a ConfigMap to mount at /etc/layertap
  env        more variables, as a list
  container  more fields of the container
  pod        more fields of the pod
*/}}
{{- define "layertap.pod" -}}
{{- $values := .root.Values }}
{{- $cache := $values.modelCache }}
{{- $resources := pick .size "cpu" "memory" }}
{{- $tolerations := .size.tolerations | default list }}
{{- if .size.gpus }}
  {{- $_ := set $resources "nvidia.com/gpu" .size.gpus }}
  {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- $requests := deepCopy $resources }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- if .models }}
  {{- $mounts = append $mounts (dict "name" "models" "mountPath" "/models") }}
  {{- if $cache.claim }}
    {{- $volumes = append $volumes (dict "name" "models" "persistentVolumeClaim" (dict "claimName" $cache.claim)) }}
  {{- else }}
    {{- $volumes = append $volumes (dict "name" "models" "emptyDir" dict) }}
    {{- $_ := set $requests "ephemeral-storage" $cache.size }}
  {{- end }}
{{- end }}
{{- with .size.sharedMemory }}
  {{- $mounts = append $mounts (dict "name" "shared-memory" "mountPath" "/dev/shm") }}
  {{- $volumes = append $volumes (dict "name" "shared-memory" "emptyDir" (dict "medium" "Memory" "sizeLimit" .)) }}
{{- end }}
{{- with .script }}
  {{- $mounts = append $mounts (dict "name" "script" "mountPath" "/etc/layertap") }}
  {{- $volumes = append $volumes (dict "name" "script" "configMap" (dict "name" .)) }}
{{- end -}}
metadata:
  labels: {{- include "layertap.labels" . | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  serviceAccountName: {{ .root.Release.Name | quote }}
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . | quote }}
    {{- end }}
  {{- end }}
  {{- range $field, $value := merge (dict "tolerations" $tolerations "volumes" $volumes) (pick .size "nodeSelector" "affinity") (.pod | default dict) }}
  {{- if $value }}
  {{ $field }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ .name }}
      image: "{{ $values.image.repository }}:{{ empty .cuda | ternary $values.image.cpuTag $values.image.cudaTag }}"
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{- include "layertap.containerSecurity" . | nindent 8 }}
      resources:
        requests: {{ toJson $requests }}
        limits: {{ toJson $resources }}
      {{- with $mounts }}
      volumeMounts: {{ toJson . }}
      {{- end }}
      {{- with concat (include "layertap.env" . | fromYamlArray) (.env | default list) }}
      env: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .container }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end }}

{{- define "layertap.env" -}}
{{- $values := .root.Values }}
{{- $plain := dict }}
{{- if .models }}
{{ include "layertap.fromSecret" (dict "name" "HF_TOKEN" "secret" $values.secrets.hub) }}
  {{- $plain = dict "HF_HOME" "/models/huggingface" "HF_HUB_OFFLINE" (ternary "1" "" $values.modelCache.offline) }}
{{- end }}
{{- if .storage }}
{{ include "layertap.fromSecret" (dict "name" "AWS_ACCESS_KEY_ID" "secret" $values.secrets.s3) }}
{{ include "layertap.fromSecret" (dict "name" "AWS_SECRET_ACCESS_KEY" "secret" $values.secrets.s3) }}
{{ include "layertap.fromSecret" (dict "name" "AWS_SESSION_TOKEN" "secret" $values.secrets.s3) }}
  {{- $s3 := dict "AWS_ENDPOINT_URL" $values.s3.endpoint "AWS_REGION" $values.s3.region "AWS_DEFAULT_REGION" $values.s3.region }}
  {{- $plain = mergeOverwrite $plain $s3 $values.env }}
{{- end }}
{{- range $name, $value := $plain }}
{{- if $value }}
- {name: {{ toJson $name }}, value: {{ toJson $value }}}
{{- end }}
{{- end }}
{{- end }}
