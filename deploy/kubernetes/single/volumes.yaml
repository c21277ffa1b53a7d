apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sightserve-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sightserve-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 30Gi} # 10 for files and batches, and the rest for exports
