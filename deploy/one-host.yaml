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
          cache_directory: /mnt/cache
          cache_persist: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 1
  strategy: {type: Recreate}  # the new pod needs the GPU of the old one
  progressDeadlineSeconds: 3600  # the first start downloads the model
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine, app.kubernetes.io/name: ucm-vllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false  # vLLM reads variables such as VLLM_PORT as its own settings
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
            - {name: kv, mountPath: /mnt/kv}
      volumes:
        - name: settings
          configMap: {name: ucm}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache  # the node's memory, which outlives the pod
          hostPath: {path: /dev/shm/ucm-one-host, type: DirectoryOrCreate}
        - name: models
          hostPath: {path: /var/lib/ucm-models, type: DirectoryOrCreate}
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
