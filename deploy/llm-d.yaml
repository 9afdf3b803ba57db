# A plug-in for llm-d's EndpointPickerConfig, to route to the engines of fleet.yaml.
plugins:
  - type: precise-prefix-cache-producer
    parameters:
      kvEventsConfig:
        topicFilter: kv@
        discoverPods: true
        podDiscoveryConfig: {socketPort: 5557}
      indexerConfig:
        # llm-d gives a medium that is not listed the weight 1, as if it were the GPU.
        kvCacheBackendConfigs:
          - {name: gpu, weight: 1.0}
          - {name: cpu, weight: 0.8}  # Cache
          - {name: storage, weight: 0.3}  # any tier below it
