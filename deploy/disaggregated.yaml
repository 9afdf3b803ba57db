# Prefillers and decoders that exchange KV through S3. It needs a ReadWriteMany claim named
# ucm-models. Give the service account a role, or else make a secret named ucm-s3, with
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ucm
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ucm
data:
  ucm.yaml: |
    ucm_connectors:
      - ucm_connector_name: UcmPipelineStore
        ucm_connector_config:
          store_pipeline: Cache|S3
          s3_url: s3://kv-cache/qwen
          s3_endpoint: https://minio.storage.svc:9000
          cache_buffer_capacity_gb: 48
          cache_directory: /mnt/cache
          cache_persist: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefiller
spec:
  replicas: 2
  strategy:  # a new pod takes the GPUs of an old one, so none need be spare
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 3600  # the first start downloads the model
  selector:
    matchLabels: {app: prefiller}
  template:
    metadata:
      labels: {app: prefiller, app.kubernetes.io/name: ucm-vllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false  # vLLM reads variables such as VLLM_PORT as its own settings
      serviceAccountName: ucm
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: ucm-vllm
          command: [vllm, serve, Qwen/Qwen2.5-14B-Instruct]
          args:
            - --tensor-parallel-size=2
            - --shutdown-timeout=60
            - '--kv-transfer-config={"kv_connector": "UCMConnector", "kv_role": "kv_both"}'
          env:
            - {name: UCM_CONFIG_FILE, value: /etc/ucm/ucm.yaml}
            - {name: HF_HOME, value: /mnt/models}
          envFrom:
            - secretRef: {name: ucm-s3, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          lifecycle:
            preStop:  # requests still arrive until every proxy has heard that the pod is ending
              exec: {command: [sleep, "10"]}
          resources:
            limits: {nvidia.com/gpu: 2, memory: 96Gi}
          volumeMounts:
            - {name: settings, mountPath: /etc/ucm}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /mnt/cache}
            - {name: models, mountPath: /mnt/models}
      volumes:
        - name: settings
          configMap: {name: ucm}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache  # the node's memory, which outlives the pod
          hostPath: {path: /dev/shm/ucm-disaggregated, type: DirectoryOrCreate}
        - name: models
          persistentVolumeClaim: {claimName: ucm-models}
---
apiVersion: v1
kind: Service
metadata:
  name: prefiller
spec:
  selector: {app: prefiller}
  ports:
    - port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decoder
spec:
  replicas: 4
  strategy:  # a new pod takes the GPUs of an old one, so none need be spare
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 3600  # the first start downloads the model
  selector:
    matchLabels: {app: decoder}
  template:
    metadata:
      labels: {app: decoder, app.kubernetes.io/name: ucm-vllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false  # vLLM reads variables such as VLLM_PORT as its own settings
      serviceAccountName: ucm
      terminationGracePeriodSeconds: 120
      containers:
        - name: vllm
          image: ucm-vllm
          command: [vllm, serve, Qwen/Qwen2.5-14B-Instruct]
          args:
            - --tensor-parallel-size=1
            - --shutdown-timeout=60
            - '--kv-transfer-config={"kv_connector": "UCMConnector", "kv_role": "kv_both"}'
          env:
            - {name: UCM_CONFIG_FILE, value: /etc/ucm/ucm.yaml}
            - {name: HF_HOME, value: /mnt/models}
          envFrom:
            - secretRef: {name: ucm-s3, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          lifecycle:
            preStop:  # requests still arrive until every proxy has heard that the pod is ending
              exec: {command: [sleep, "10"]}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 96Gi}
          volumeMounts:
            - {name: settings, mountPath: /etc/ucm}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /mnt/cache}
            - {name: models, mountPath: /mnt/models}
      volumes:
        - name: settings
          configMap: {name: ucm}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache  # the node's memory, which outlives the pod
          hostPath: {path: /dev/shm/ucm-disaggregated, type: DirectoryOrCreate}
        - name: models
          persistentVolumeClaim: {claimName: ucm-models}
---
apiVersion: v1
kind: Service
metadata:
  name: decoder
spec:
  selector: {app: decoder}
  ports:
    - port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      terminationGracePeriodSeconds: 120
      containers:
        - name: router
          image: ucm-vllm
          command: [vllm-router]
          args:
            - --vllm-pd-disaggregation
            - --host=0.0.0.0
            - --port=8000
            - --prefill=http://prefiller:8000
            - --decode=http://decoder:8000
          readinessProbe:
            tcpSocket: {port: 8000}
          lifecycle:
            preStop:  # requests still arrive until every proxy has heard that the pod is ending
              exec: {command: [sleep, "10"]}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - port: 8000
