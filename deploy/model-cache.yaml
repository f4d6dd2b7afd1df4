# A volume for `modelCache.claim`, and a pod through which to copy weights into it. See docs/deployment.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: layertap-models
spec:
  accessModes: [ReadWriteMany]
  storageClassName: shared # one that many nodes can mount, such as NFS
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: layertap-models
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  volumes:
    - {name: models, persistentVolumeClaim: {claimName: layertap-models}}
  containers:
    - name: copy
      image: python:3.14-slim-trixie
      command: [sleep, infinity]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      resources:
        requests: {cpu: 500m, memory: 1Gi}
      volumeMounts:
        - {name: models, mountPath: /models}
