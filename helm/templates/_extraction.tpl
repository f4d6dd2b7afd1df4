{{/*
The job's command. It is a script, because a RayJob's entrypoint passes through two shells that would expand a
glob or a prompt's $.
*/}}
{{- define "layertap.extractScript" -}}
{{- $job := .Values.extraction }}
{{- $store := printf "%s/%s.zarr" (trimSuffix "/" .Values.stores) (required "Set extraction.store." $job.store | trimSuffix ".zarr") }}
{{- $words := include "layertap.flags" $job.options | fromJsonArray }}
{{- $words = concat $words (list (print "--store=" $store) "--" (required "Set extraction.input." $job.input)) -}}
set -e
echo $$ > ~/driver.pid
{{- with $job.workers }}
{{- if lt (int .min) (int .max) }}
{{- /* KubeRay holds a job back until all the workers that it was asked for run, so ask for the rest only now. */}}
python - <<END
import ray, ray.autoscaler.sdk
ray.init()
ray.autoscaler.sdk.request_resources(bundles=[{{ empty .gpus | ternary (dict "CPU" .cpu) (dict "GPU" .gpus) | toJson }}] * {{ int .max }})
END
{{- end }}
{{- end }}
exec layertap extract
{{- range $words }} \
  '{{ replace "'" "'\\''" . }}'
{{- end }}
{{- end }}

{{/* Takes `root`, and `script`: the name of the ConfigMap. */}}
{{- define "layertap.extractSpec" -}}
{{- $job := .root.Values.extraction }}
{{- $both := dict "cuda" $job.workers.gpus "models" true }}
{{- /* Ray kills a job's driver outright when its node stops. Told first, it commits and gives up its lease. */}}
{{- $stop := "pid=$(cat ~/driver.pid) && kill $pid && while kill -0 $pid; do sleep 0.2; done; true" }}
{{- $head := dict "script" .script "annotations" (dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "false") }}
{{- $_ := set $head "env" (list (dict "name" "RAY_JOB_STOP_WAIT_TIME_S" "value" "25")) }}
{{- $_ := set $head "container" (dict "lifecycle" (dict "preStop" (dict "exec" (dict "command" (list "bash" "-c" $stop))))) }}
{{- $autoscale := lt (int $job.workers.min) (int $job.workers.max) }}
{{- $small := merge (dict "cpu" "200m" "memory" "512Mi") (omit $job.head "sharedMemory") }}
{{- $submitter := dict "root" .root "component" "extraction" "name" "submitter" "size" $small "pod" (dict "restartPolicy" "Never") -}}
entrypoint: bash /etc/layertap/extract.sh
backoffLimit: {{ int $job.retries }}
shutdownAfterJobFinishes: true
submitterPodTemplate: {{- include "layertap.pod" $submitter | nindent 2 }}
rayClusterSpec:
  {{- include "layertap.rayCluster" (dict "root" .root "component" "extraction" "values" $job "autoscale" $autoscale "both" $both "head" $head) | nindent 2 }}
{{- end }}

{{- define "layertap.extractName" -}}
{{- $parts := list (include "layertap.extractScript" .) (include "layertap.extractSpec" (dict "root" . "script" "-")) .Values.extraction.run }}
{{- .Release.Name }}-extract-{{ toJson $parts | sha256sum | trunc 8 }}
{{- end }}
