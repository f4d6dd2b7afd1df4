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
        - name: RAY_ADDRESS
          value: ray://layertap-probes:10001
        - name: RAY_AUTH_MODE
          value: token
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef:
              key: auth_token
              name: layertap
              optional: false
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
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels:
    app.kubernetes.io/component: probes
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap-probes
spec:
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: probes
          app.kubernetes.io/instance: layertap
          app.kubernetes.io/part-of: layertap
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: service
          app.kubernetes.io/instance: layertap
          app.kubernetes.io/part-of: layertap
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: model
          app.kubernetes.io/instance: layertap
          app.kubernetes.io/part-of: layertap
    ports:
    - port: 10001
  podSelector:
    matchLabels:
      app.kubernetes.io/component: probes
      app.kubernetes.io/instance: layertap
      app.kubernetes.io/part-of: layertap
  policyTypes:
  - Ingress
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
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  labels:
    app.kubernetes.io/component: probes
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap-probes
spec:
  authOptions:
    mode: token
    secretName: layertap
  autoscalerOptions:
    idleTimeoutSeconds: 300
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
        labels:
          app.kubernetes.io/component: probes
          app.kubernetes.io/instance: layertap
          app.kubernetes.io/part-of: layertap
      spec:
        automountServiceAccountToken: true
        containers:
        - env:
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
          - name: GRPC_ENABLE_FORK_SUPPORT
            value: '0'
          image: layertap:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          name: head
          resources:
            limits:
              cpu: 1
              memory: 6Gi
            requests:
              cpu: 1
              memory: 6Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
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
        terminationGracePeriodSeconds: 60
  rayVersion: 2.61.0
  workerGroupSpecs:
  - groupName: workers
    maxReplicas: 4
    minReplicas: 0
    rayStartParams: {}
    replicas: 0
    template:
      metadata:
        labels:
          app.kubernetes.io/component: probes
          app.kubernetes.io/instance: layertap
          app.kubernetes.io/part-of: layertap
      spec:
        containers:
        - env:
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
          image: layertap:0.1.0-cpu
          imagePullPolicy: IfNotPresent
          name: worker
          resources:
            limits:
              cpu: 4
              memory: 24Gi
            requests:
              cpu: 4
              memory: 24Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
          volumeMounts:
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
        serviceAccountName: layertap
        volumes:
        - emptyDir:
            medium: Memory
            sizeLimit: 2Gi
          name: shared-memory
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
kind: Service
metadata:
  labels:
    app.kubernetes.io/component: probes
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap-probes
spec:
  ports:
  - name: client
    port: 10001
  selector:
    app.kubernetes.io/component: probes
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
    ray.io/node-type: head
---
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  labels:
    app.kubernetes.io/instance: layertap
    app.kubernetes.io/part-of: layertap
  name: layertap
