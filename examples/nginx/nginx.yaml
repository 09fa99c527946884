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
      # It says what it holds whenever a resize changes that.
      command: [sh, -c]
      args:
        - |
          echo "$(POD) runs on $SLOTYARD_NODE with $SLOTYARD_CPUS CPUs and $SLOTYARD_MEMORY bytes"
          while :; do
            now=$(cat "$SLOTYARD_ALLOCATION_FILE")
            [ "$now" = "$was" ] || echo "pid $$$$ holds $now"
            was=$now
            sleep 0.1
          done
      env:
        - name: POD
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
      resources:
        requests:
          cpu: 500m
          memory: 1024M
