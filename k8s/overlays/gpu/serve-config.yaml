apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tokenmill-chat
  namespace: tokenmill
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: tokenmill
        import_path: tokenmill_serve.application:build
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          state: /shared/services/tokenmill-chat.json
          scaling: {least: 1, most: 8}
          engine: {device: cuda}
          front_resources: {front: 1}
