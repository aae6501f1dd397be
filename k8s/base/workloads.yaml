# A standing cluster, a training job and a service. They are one List so that they can share anchors.
# There is every kind of worker group here. An overlay, or `tokenmill k8s`, keeps those it needs.
apiVersion: v1
kind: List
items:
  # For `tokenmill ... --cluster URL`. When idle, it is only its head.
  - apiVersion: ray.io/v1
    kind: RayCluster
    metadata:
      name: tokenmill
      namespace: tokenmill
      labels: {app.kubernetes.io/component: cluster}
    spec: &cluster
      rayVersion: 2.61.0
      authOptions: {mode: token, secretName: tokenmill-ray-token}
      enableInTreeAutoscaling: true
      autoscalerOptions:
        version: v2
        idleTimeoutSeconds: 120
        securityContext: &unprivileged
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
      headGroupSpec: &head
        resources: {CPU: "0"}  # it runs the driver, and no tasks
        rayStartParams: {}
        template:
          metadata: &ours
            labels: {app.kubernetes.io/part-of: tokenmill}
          spec: &pod
            restartPolicy: Never  # the autoscaler takes a pod for one life of a Ray node
            terminationGracePeriodSeconds: 660
            securityContext: &not-root
              runAsNonRoot: true
              runAsUser: 1000
              runAsGroup: 1000
              fsGroup: 1000
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
            affinity: &not-on-spot
              nodeAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  nodeSelectorTerms:
                    - matchExpressions:
                        - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                        - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                        - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                        - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
            volumes:
              - &shared {name: shared, persistentVolumeClaim: {claimName: tokenmill-shared}}
              - &home {name: home, emptyDir: {}}
              - &ray-home {name: ray-home, configMap: {name: tokenmill-ray-home}}
            containers:
              - &ray
                name: ray
                image: tokenmill
                envFrom:
                  - configMapRef: {name: tokenmill-environment}
                  - secretRef: {name: tokenmill-credentials, optional: true}
                ports:
                  - {name: gcs-server, containerPort: 6379}
                  - {name: dashboard, containerPort: 8265}
                  - &metrics {name: metrics, containerPort: 8080}
                  - &serve {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "2", memory: 8Gi}
                securityContext: *unprivileged
                startupProbe:
                  httpGet: &node-health {path: /api/healthz, port: 52365}
                  periodSeconds: 2
                  timeoutSeconds: 5
                  failureThreshold: 150
                readinessProbe: {httpGet: *node-health, timeoutSeconds: 5, failureThreshold: 6}
                livenessProbe: {httpGet: *node-health, timeoutSeconds: 5, failureThreshold: 60}
                volumeMounts:
                  - &at-shared {name: shared, mountPath: /shared}
                  - &at-home {name: home, mountPath: /home/tokenmill}
                  - &at-ray-home
                    name: ray-home
                    mountPath: /home/tokenmill/ray_bootstrap_config.yaml
                    subPath: ray_bootstrap_config.yaml
      # Spot groups have the lower priority, so they take what the others have no room for.
      workerGroupSpecs:
        - &gpu
          groupName: gpu
          minReplicas: 0
          maxReplicas: 4
          priority: 1
          rayStartParams: {}
          template:
            metadata: *ours
            spec: &gpu-pod
              <<: *pod
              automountServiceAccountToken: false
              tolerations:
                - &gpu-taint {key: nvidia.com/gpu, operator: Exists}
              containers:
                - &gpu-worker
                  <<: *ray
                  ports: [*metrics, *serve]
                  resources:
                    limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
        - &gpu-spot
          <<: *gpu
          groupName: gpu-spot
          priority: 0
          template:
            metadata: *ours
            spec: &gpu-spot-pod
              <<: *gpu-pod
              affinity: &on-spot
                nodeAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    nodeSelectorTerms:
                      - matchExpressions:
                          - {key: cloud.google.com/gke-spot, operator: In, values: ["true"]}
                      - matchExpressions:
                          - {key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}
                      - matchExpressions:
                          - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
                      - matchExpressions:
                          - {key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}
              tolerations:
                - *gpu-taint
                - &gke-spot-taint {key: cloud.google.com/gke-spot, operator: Exists}
                - &aks-spot-taint {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
        - &cpu
          <<: *gpu
          groupName: cpu
          template:
            metadata: *ours
            spec: &cpu-pod
              <<: *pod
              automountServiceAccountToken: false
              containers:
                - &cpu-worker
                  <<: *gpu-worker
                  resources:
                    limits: {cpu: "4", memory: 8Gi}
        - &cpu-spot
          <<: *gpu-spot
          groupName: cpu-spot
          template:
            metadata: *ours
            spec: &cpu-spot-pod
              <<: *cpu-pod
              affinity: *on-spot
              tolerations: [*gke-spot-taint, *aks-spot-taint]

  # The recipe is a file, because an entrypoint passes through two shells.
  - apiVersion: v1
    kind: ConfigMap
    metadata:
      name: tokenmill-train
      namespace: tokenmill
      labels: {app.kubernetes.io/component: job}
    data:
      recipe.yaml: |
        extends: tiny
        run:
          dir: /shared/runs/tokenmill-train
        data:
          inputs: /shared/text

  - apiVersion: ray.io/v1
    kind: RayJob
    metadata:
      name: tokenmill-train
      namespace: tokenmill
      labels: {app.kubernetes.io/component: job}
    spec:
      entrypoint: tokenmill run /etc/tokenmill/recipe.yaml
      backoffLimit: 2  # each try has a new cluster, and resumes
      shutdownAfterJobFinishes: true
      ttlSecondsAfterFinished: 60
      submitterPodTemplate:
        metadata: *ours
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: *not-root
          affinity: *not-on-spot
          containers:
            - name: submitter
              image: tokenmill
              resources:
                limits: {cpu: 500m, memory: 1Gi}
              securityContext: *unprivileged
      rayClusterSpec:
        <<: *cluster
        headGroupSpec:
          <<: *head
          template:
            metadata: *ours
            spec:
              <<: *pod
              volumes: [*shared, *home, *ray-home, {name: recipe, configMap: {name: tokenmill-train}}]
              containers:
                - <<: *ray
                  volumeMounts:
                    [*at-shared, *at-home, *at-ray-home, {name: recipe, mountPath: /etc/tokenmill}]

  - apiVersion: ray.io/v1
    kind: RayService
    metadata:
      name: tokenmill-chat
      namespace: tokenmill
      labels: {app.kubernetes.io/component: service}
    spec:
      excludeHeadPodFromServeSvc: true
      rayClusterDeletionDelaySeconds: 660  # after an upgrade, the old cluster finishes its requests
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
              scaling: {least: 1, most: 4}
              engine: {device: cpu}
              cpus: 4
              front_resources: {front: 1}
      rayClusterConfig:
        <<: *cluster
        gcsFaultToleranceOptions:
          redisAddress: tokenmill-redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: tokenmill-redis, key: password}
        headGroupSpec:
          <<: *head
          template:
            metadata: *ours
            spec:
              <<: *pod
              terminationGracePeriodSeconds: 30  # it has no requests to finish
              containers:
                - <<: *ray
                  env: &keys  # Serve may build the application on any node
                    - name: TOKENMILL_API_KEY
                      valueFrom:
                        secretKeyRef: {name: tokenmill-keys, key: api-key}
                    - name: TOKENMILL_ADMIN_KEY
                      valueFrom:
                        secretKeyRef: {name: tokenmill-keys, key: admin-key}
        workerGroupSpecs:
          - <<: *gpu
            template:
              metadata: &engine
                labels:
                  app.kubernetes.io/part-of: tokenmill
                  app.kubernetes.io/instance: tokenmill-chat
                  app.kubernetes.io/component: engine
              spec:
                <<: *gpu-pod
                containers: &gpu-engine
                  - <<: *gpu-worker
                    env: *keys
                    # Requests come to any ready pod, so it is ready only while its proxy is.
                    readinessProbe: &proxy-health
                      httpGet: {path: /-/healthz, port: serve}
                      periodSeconds: 5
                      timeoutSeconds: 5
                      failureThreshold: 1
          - <<: *gpu-spot
            template:
              metadata: *engine
              spec: {<<: *gpu-spot-pod, containers: *gpu-engine}
          - <<: *cpu
            template:
              metadata: *engine
              spec:
                <<: *cpu-pod
                containers: &cpu-engine
                  - {<<: *cpu-worker, env: *keys, readinessProbe: *proxy-health}
          - <<: *cpu-spot
            template:
              metadata: *engine
              spec: {<<: *cpu-spot-pod, containers: *cpu-engine}
          # The API front has its own pod, or it would keep a GPU pod from going.
          - groupName: front
            replicas: 1
            minReplicas: 1
            maxReplicas: 2  # a second starts while the first drains
            resources: {CPU: "0", front: "1"}
            rayStartParams: {}
            template:
              metadata:
                labels:
                  app.kubernetes.io/part-of: tokenmill
                  app.kubernetes.io/instance: tokenmill-chat
                  app.kubernetes.io/component: front
              spec:
                <<: *cpu-pod
                containers:
                  - <<: *cpu-worker
                    env: *keys
                    readinessProbe: *proxy-health
                    resources:
                      limits: {cpu: "2", memory: 4Gi}

  # Only a number will do: a RayCluster has no scale for a percentage to refer to.
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata:
      name: tokenmill-chat
      namespace: tokenmill
      labels: {app.kubernetes.io/component: service}
    spec:
      minAvailable: 1
      unhealthyPodEvictionPolicy: AlwaysAllow
      selector:
        matchLabels:
          app.kubernetes.io/instance: tokenmill-chat
          app.kubernetes.io/component: engine
