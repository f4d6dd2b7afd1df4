# Generated from helm/ by deploy/generate.py. Change it in an overlay, as ../example does.
apiVersion: v1
data:
  extract.sh: |
    set -e
    echo $$ > ~/driver.pid
    python - <<END
    import ray, ray.autoscaler.sdk
    ray.init()
    ray.autoscaler.sdk.request_resources(bundles=[{"GPU":1}] * 8)
    END
    exec layertap extract \
      '--model=google/gemma-4-31B-it' \
      '--store=s3://YOUR-BUCKET/stores/photos.zarr' \
      '--' \
      's3://YOUR-BUCKET/shards/*.tar'
kind: ConfigMap
metadata:
  labels:
    app.kubernetes.io/component: extraction
    app.kubernetes.io/instance: layertap-job
    app.kubernetes.io/part-of: layertap
  name: layertap-job-extract
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels:
    app.kubernetes.io/component: extraction
    app.kubernetes.io/instance: layertap-job
    app.kubernetes.io/part-of: layertap
  name: layertap-job-extract
spec:
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: extraction
          app.kubernetes.io/instance: layertap-job
          app.kubernetes.io/part-of: layertap
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: ray-system
      podSelector:
        matchLabels:
          app.kubernetes.io/name: kuberay-operator
    ports:
    - port: 8265
  podSelector:
    matchLabels:
      app.kubernetes.io/component: extraction
      app.kubernetes.io/instance: layertap-job
      app.kubernetes.io/part-of: layertap
  policyTypes:
  - Ingress
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  labels:
    app.kubernetes.io/component: extraction
    app.kubernetes.io/instance: layertap-job
    app.kubernetes.io/part-of: layertap
  name: layertap-job-extract
spec:
  backoffLimit: 6
  entrypoint: bash /etc/layertap/extract.sh
  rayClusterSpec:
    authOptions:
      mode: token
      secretName: layertap
    autoscalerOptions:
      imagePullPolicy: IfNotPresent
      resources:
        limits:
          cpu: 500m
          memory: 512Mi
        requests:
          cpu: 200m
          memory: 512Mi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
      version: v2
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: '0'
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          labels:
            app.kubernetes.io/component: extraction
            app.kubernetes.io/instance: layertap-job
            app.kubernetes.io/part-of: layertap
        spec:
          automountServiceAccountToken: true
          containers:
          - env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  key: HF_TOKEN
                  name: layertap
                  optional: true
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef:
                  key: AWS_ACCESS_KEY_ID
                  name: layertap
                  optional: true
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef:
                  key: AWS_SECRET_ACCESS_KEY
                  name: layertap
                  optional: true
            - name: AWS_SESSION_TOKEN
              valueFrom:
                secretKeyRef:
                  key: AWS_SESSION_TOKEN
                  name: layertap
                  optional: true
            - name: HF_HOME
              value: /models/huggingface
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: '25'
            image: layertap:0.1.0-cuda
            imagePullPolicy: IfNotPresent
            lifecycle:
              preStop:
                exec:
                  command:
                  - bash
                  - -c
                  - pid=$(cat ~/driver.pid) && kill $pid && while kill -0 $pid; do sleep 0.2; done; true
            name: head
            resources:
              limits:
                cpu: 2
                memory: 12Gi
              requests:
                cpu: 2
                ephemeral-storage: 80Gi
                memory: 12Gi
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - mountPath: /models
              name: models
            - mountPath: /etc/layertap
              name: script
          enableServiceLinks: false
          securityContext:
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            runAsGroup: 1000
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile:
              type: RuntimeDefault
          serviceAccountName: layertap-job
          terminationGracePeriodSeconds: 60
          volumes:
          - emptyDir: {}
            name: models
          - configMap:
              name: layertap-job-extract
            name: script
    rayVersion: 2.61.0
    workerGroupSpecs:
    - groupName: workers
      maxReplicas: 8
      minReplicas: 1
      rayStartParams: {}
      replicas: 1
      template:
        metadata:
          labels:
            app.kubernetes.io/component: extraction
            app.kubernetes.io/instance: layertap-job
            app.kubernetes.io/part-of: layertap
        spec:
          containers:
          - env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  key: HF_TOKEN
                  name: layertap
                  optional: true
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef:
                  key: AWS_ACCESS_KEY_ID
                  name: layertap
                  optional: true
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef:
                  key: AWS_SECRET_ACCESS_KEY
                  name: layertap
                  optional: true
            - name: AWS_SESSION_TOKEN
              valueFrom:
                secretKeyRef:
                  key: AWS_SESSION_TOKEN
                  name: layertap
                  optional: true
            - name: HF_HOME
              value: /models/huggingface
            image: layertap:0.1.0-cuda
            imagePullPolicy: IfNotPresent
            name: worker
            resources:
              limits:
                cpu: 8
                memory: 96Gi
                nvidia.com/gpu: 1
              requests:
                cpu: 8
                ephemeral-storage: 80Gi
                memory: 96Gi
                nvidia.com/gpu: 1
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            volumeMounts:
            - mountPath: /models
              name: models
            - mountPath: /dev/shm
              name: shared-memory
          enableServiceLinks: false
          securityContext:
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            runAsGroup: 1000
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile:
              type: RuntimeDefault
          serviceAccountName: layertap-job
          tolerations:
          - effect: NoSchedule
            key: nvidia.com/gpu
            operator: Exists
          volumes:
          - emptyDir: {}
            name: models
          - emptyDir:
              medium: Memory
              sizeLimit: 8Gi
            name: shared-memory
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata:
      labels:
        app.kubernetes.io/component: extraction
        app.kubernetes.io/instance: layertap-job
        app.kubernetes.io/part-of: layertap
    spec:
      containers:
      - image: layertap:0.1.0-cpu
        imagePullPolicy: IfNotPresent
        name: submitter
        resources:
          limits:
            cpu: 200m
            memory: 512Mi
          requests:
            cpu: 200m
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
      enableServiceLinks: false
      restartPolicy: Never
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: layertap-job
---
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/instance: layertap-job
    app.kubernetes.io/part-of: layertap
  name: layertap-job
