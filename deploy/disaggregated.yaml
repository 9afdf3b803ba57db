# Prefillers and decoders that exchange KV through S3. It needs a secret named ucm-s3, with
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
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
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefiller
spec:
  replicas: 2
  selector:
    matchLabels: {app: prefiller}
  template:
    metadata:
      labels: {app: prefiller}
    spec:
      enableServiceLinks: false  # vLLM reads variables such as VLLM_PORT as its own settings
      containers:
        - name: vllm
          image: ucm-vllm
          command: [vllm, serve, Qwen/Qwen2.5-14B-Instruct]
          args:
            - --tensor-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "UCMConnector", "kv_role": "kv_both"}'
          env:
            - {name: UCM_CONFIG_FILE, value: /etc/ucm/ucm.yaml}
          envFrom:
            - secretRef: {name: ucm-s3}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 2, memory: 96Gi}
          volumeMounts:
            - {name: settings, mountPath: /etc/ucm}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: settings
          configMap: {name: ucm}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 56Gi}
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
  selector:
    matchLabels: {app: decoder}
  template:
    metadata:
      labels: {app: decoder}
    spec:
      enableServiceLinks: false  # vLLM reads variables such as VLLM_PORT as its own settings
      containers:
        - name: vllm
          image: ucm-vllm
          command: [vllm, serve, Qwen/Qwen2.5-14B-Instruct]
          args:
            - --tensor-parallel-size=1
            - '--kv-transfer-config={"kv_connector": "UCMConnector", "kv_role": "kv_both"}'
          env:
            - {name: UCM_CONFIG_FILE, value: /etc/ucm/ucm.yaml}
          envFrom:
            - secretRef: {name: ucm-s3}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 96Gi}
          volumeMounts:
            - {name: settings, mountPath: /etc/ucm}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: settings
          configMap: {name: ucm}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 56Gi}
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
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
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
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - port: 8000
