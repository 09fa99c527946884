apiVersion: v1
kind: Pod
metadata:
  name: nginx
  namespace: yunikorn
  labels:
    app: nginx
    applicationId: nginx_2019_01_22_00001
    queue: root.sandbox
spec:
  schedulerName: yunikorn
  containers:
    - name: nginx
      image: nginx:1.27
      # No image is pulled, so this stands in for a web server that the node may not have.
      command: [sh, -c]
      args:
        - echo "$(POD) runs on $SLOTYARD_NODE with $SLOTYARD_CPUS CPUs and $SLOTYARD_MEMORY bytes"; exec sleep 3600
      env:
        - name: POD
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
      resources:
        requests:
          cpu: 500m
          memory: 1024M
