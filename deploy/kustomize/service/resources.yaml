# Generated from helm/ by deploy/generate.py. Change it in an overlay, as ../example does.
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/component: service
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: service
      app.kubernetes.io/instance: layertap
      app.kubernetes.io/part-of: layertap
  template:
    metadata:
      labels:
        app.kubernetes.io/component: service
        app.kubernetes.io/instance: layertap
        app.kubernetes.io/part-of: layertap
    spec:
      containers:
      - args:
        - serve
        - s3://YOUR-BUCKET/stores
        - --host=0.0.0.0
        - --port=8000
        - --job-workers=1
        - --lookup-cache-gb=0.5
        - --search-cache-gb=6
        command:
        - layertap
        env:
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
        image: layertap:0.1.0-cpu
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
            cpu: 2
            memory: 12Gi
          requests:
            cpu: 2
            memory: 12Gi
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
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 1000
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: layertap
      terminationGracePeriodSeconds: 50
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: service
            app.kubernetes.io/instance: layertap
            app.kubernetes.io/part-of: layertap
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  labels:
    app.kubernetes.io/component: service
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap
spec:
  maxReplicas: 6
  metrics:
  - resource:
      name: cpu
      target:
        averageUtilization: 70
        type: Utilization
    type: Resource
  minReplicas: 2
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: layertap
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    app.kubernetes.io/component: service
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: service
      app.kubernetes.io/instance: layertap
      app.kubernetes.io/part-of: layertap
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/component: service
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap
spec:
  ports:
  - name: http
    port: 8000
    targetPort: http
  selector:
    app.kubernetes.io/component: service
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  type: ClusterIP
---
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap
