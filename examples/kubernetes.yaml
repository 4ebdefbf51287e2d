# A scheduler, two servers and four worker pods. Put your own image in all three places, then:
#
#   head -c 32 /dev/urandom | base64 |
#     kubectl create secret generic train --from-file=BPSCOMPRESS_SECRET=/dev/stdin
#   kubectl apply -f examples/kubernetes.yaml
#
# Pods share no home folder, so they need that secret.
# When one pod fails they all do. Delete the three jobs and apply this again to resume.
apiVersion: v1
kind: ConfigMap
metadata:
  name: train
data:
  DMLC_PS_ROOT_URI: train-scheduler
  DMLC_PS_ROOT_PORT: "9000"
  DMLC_NUM_WORKER: "4"
  DMLC_NUM_SERVER: "2"
  BYTEPS_FORCE_DISTRIBUTED: "1" # so that a single worker pod would use the servers too
---
apiVersion: v1
kind: Service
metadata:
  name: train-scheduler
spec:
  selector: {job-name: train-scheduler}
  ports: [{port: 9000}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-scheduler
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: scheduler
          image: your-image
          command: [bpscompress, scheduler]
          envFrom: [{configMapRef: {name: train}}, {secretRef: {name: train}}]
          env:
            # The service's address is not the pod's own, so the scheduler cannot listen on it.
            - {name: DMLC_PS_ROOT_URI, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-servers
spec:
  completions: 2 # DMLC_NUM_SERVER
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: server
          image: your-image
          command: [bpscompress, server]
          envFrom: [{configMapRef: {name: train}}, {secretRef: {name: train}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-workers
spec:
  completionMode: Indexed
  completions: 4 # DMLC_NUM_WORKER
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: your-image
          command: [bpslaunch, python, train.py]
          envFrom: [{configMapRef: {name: train}}, {secretRef: {name: train}}]
          env:
            - {name: DMLC_ROLE, value: worker}
            - name: DMLC_WORKER_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
