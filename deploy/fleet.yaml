# Engines that share a mount, and publish KV events for a router. It needs ReadWriteMany claims
# named ucm-kv and ucm-models.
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
          cache_directory: /mnt/cache
          cache_persist: true
          nfs_capacity_gb: 13700
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 8
  strategy:  # a new pod takes the GPUs of an old one, so none need be spare
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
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
            # llm-d hears only this topic. It must name the model as requests do.
            - >-
              --kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5557", "topic": "kv@$(POD_IP):8000@Qwen/Qwen2.5-14B-Instruct"}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: UCM_CONFIG_FILE, value: /etc/ucm/ucm.yaml}
            - {name: HF_HOME, value: /mnt/models}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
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
          hostPath: {path: /dev/shm/ucm-fleet, type: DirectoryOrCreate}
        - name: models
          persistentVolumeClaim: {claimName: ucm-models}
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
