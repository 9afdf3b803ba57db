# One engine, with Cache over a disk of its host. The image is deploy/Dockerfile's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ucm
data:
  ucm.yaml: |
    ucm_connectors:
      - ucm_connector_name: UcmPipelineStore
        ucm_connector_config:
          storage_backends: /mnt/kv
          cache_buffer_capacity_gb: 48
          posix_capacity_gb: 1000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 1
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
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
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 96Gi}
          volumeMounts:
            - {name: settings, mountPath: /etc/ucm}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: kv, mountPath: /mnt/kv}
      volumes:
        - name: settings
          configMap: {name: ucm}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 56Gi}
        - name: kv
          hostPath: {path: /var/lib/ucm, type: DirectoryOrCreate}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: {app: engine}
  ports:
    - port: 8000
