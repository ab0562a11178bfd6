# serve run deploy/ray-serve.yaml
# docs/deployment.md explains this file, and what to change for Neuron.

proxy_location: EveryNode
http_options:
  host: 127.0.0.1  # set an API key before listening on other addresses
  port: 8080

applications:
  - name: llm
    route_prefix: /
    import_path: pipeline.ray_serve.application:build
    args:  # the keys of a config file
      model_dir: HuggingFaceTB/SmolLM2-135M-Instruct
      max_num_seqs: 32
      memory_limit_gb: 4  # for each replica, since several can share a node
    deployments:
      - name: Pipeline
        ray_actor_options:
          num_cpus: 2
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 24  # a little under max_num_seqs
