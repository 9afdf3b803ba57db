# Engines that share a mount, and publish KV events for a router. It needs a ReadWriteMany claim
# named ucm-kv.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ucm
data:
  ucm.yaml: |
    ucm_connectors:
      - ucm_connector_name: UcmPipelineStore
        ucm_connector_config:
          store_pipeline: Cache|NFS
          storage_backends: /mnt/kv
          cache_buffer_capacity_gb: 48
          nfs_capacity_gb: 13700
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 8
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
            - '--kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq"}'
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
          persistentVolumeClaim: {claimName: ucm-kv}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: {app: engine}
  ports:
    - port: 8000
