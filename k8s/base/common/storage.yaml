# Every pod mounts it at /shared. The default storage class must allow ReadWriteMany, or name another.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tokenmill-shared
  namespace: tokenmill
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
