# Generated from helm/ by deploy/generate.py. Change it in an overlay, as ../example does.
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/component: model
    app.kubernetes.io/instance: layertap-gpu
    app.kubernetes.io/part-of: layertap
  name: layertap-gpu-model
spec:
  progressDeadlineSeconds: 3600
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: model
      app.kubernetes.io/instance: layertap-gpu
      app.kubernetes.io/part-of: layertap
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/component: model
        app.kubernetes.io/instance: layertap-gpu
        app.kubernetes.io/part-of: layertap
    spec:
      containers:
      - args:
        - serve
        - s3://YOUR-BUCKET/stores
        - --host=0.0.0.0
        - --port=8000
        - --load-model
        - --job-workers=0
        command:
        - layertap
        env:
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
        - name: LAYERTAP_TOKEN
          valueFrom:
            secretKeyRef:
              key: LAYERTAP_TOKEN
              name: layertap
              optional: false
        - name: LAYERTAP_READ_TOKEN
          valueFrom:
            secretKeyRef:
              key: LAYERTAP_READ_TOKEN
              name: layertap
              optional: true
        image: layertap:0.1.0-cuda
        imagePullPolicy: IfNotPresent
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /healthz
            port: http
          timeoutSeconds: 10
        name: layertap
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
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
        startupProbe:
          failureThreshold: 60
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 2
        volumeMounts:
        - mountPath: /models
          name: models
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: layertap-gpu
      terminationGracePeriodSeconds: 50
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: model
            app.kubernetes.io/instance: layertap-gpu
            app.kubernetes.io/part-of: layertap
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/component: model
    app.kubernetes.io/instance: layertap-gpu
    app.kubernetes.io/part-of: layertap
  name: layertap-gpu-model
spec:
  ports:
  - name: http
    port: 8000
    targetPort: http
  selector:
    app.kubernetes.io/component: model
    app.kubernetes.io/instance: layertap-gpu
    app.kubernetes.io/part-of: layertap
  type: ClusterIP
---
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/instance: layertap-gpu
    app.kubernetes.io/part-of: layertap
  name: layertap-gpu
