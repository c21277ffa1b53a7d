# Sightserve on KubeRay, with engines and pods that scale with load. See docs/replicas.md.
#
# With the KubeRay operator installed, and your own registry in place of registry.example, here and below:
#
#   docker build --target cpu --build-arg EXTRAS=ray --tag registry.example/sightserve:cpu-ray .
#   docker push registry.example/sightserve:cpu-ray
#   kubectl create secret generic sightserve --from-literal=api-key=KEY
#   kubectl apply --filename deploy/kuberay.yaml
#   kubectl port-forward service/sightserve-serve-svc 8000
#
# For GPUs, change the four places marked GPU.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: sightserve
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: sightserve
        route_prefix: /
        import_path: sightserve.server.ray_app:build
        args:
          model: smolvlm
          storage_mb: 2048  # transfers are held in the head's memory
          device: cpu  # GPU: cuda
          threads: 4  # of each engine, so a worker pod holds one
          replicas: 8  # at most
          autoscaling:
            min_replicas: 1
            target_ongoing_requests: 4  # GPU: 64
            upscale_delay_s: 30
            downscale_delay_s: 600
        deployments:
          - name: front
            ray_actor_options:
              num_cpus: 0
              resources:
                node:__internal_head__: 0.001  # where the key and the volume are
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # which keeps engines off it
      template:
        metadata:
          labels: {sightserve/ray: head}
        spec:
          securityContext: &security
            runAsNonRoot: true
            fsGroup: 10001
          # An upgrade starts the new head beside the old one, and both need the volume.
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {sightserve/ray: head}
          containers:
            - name: ray-head
              image: registry.example/sightserve:cpu-ray
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env:
                - name: SIGHTSERVE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: sightserve, key: api-key}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Ray would still post that reporting is off. This is no URL, so nothing is sent.
                - {name: RAY_USAGE_STATS_REPORT_URL, value: nowhere}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
                # Unless its home has this file, Ray asks the cloud's metadata service where it is running.
                - {name: ray-home, mountPath: /data/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: sightserve-ray-data}
            - name: ray-home
              configMap: {name: sightserve-ray-home}
    workerGroupSpecs:
      - groupName: engines
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: {sightserve/ray: worker}
          spec:
            securityContext: *security
            containers:
              - name: ray-worker
                image: registry.example/sightserve:cpu-ray  # GPU: one built from the cuda target
                env:
                  - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                resources:
                  requests: {cpu: "4", memory: 6Gi}
                  limits: {cpu: "4", memory: 6Gi}  # GPU: add nvidia.com/gpu: 1
                # Each new pod downloads and checks the model. Shared volumes here would spare it both.
                volumeMounts:
                  - {name: data, mountPath: /data}
                  - {name: models, mountPath: /models}
            volumes:
              - {name: data, emptyDir: {}}
              - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sightserve-ray-home
data:
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sightserve-ray-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
# Ray's ports run any code that they are sent, so other pods may reach only the API.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sightserve-ray
spec:
  podSelector: &ours
    matchExpressions:
      - {key: sightserve/ray, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
    - from:
        - podSelector: *ours
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
