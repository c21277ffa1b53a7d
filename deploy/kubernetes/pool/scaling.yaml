apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sightserve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sightserve, app.kubernetes.io/instance: pool}
  podMetricsEndpoints:
    - port: http
      interval: 10s
      authorization:
        credentials: {name: sightserve, key: api-key}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: sightserve
spec:
  scaleTargetRef: {name: sightserve-pool}
  minReplicaCount: 1 # with none, there would be no queue to measure
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A new pod takes minutes, during which the same queue would ask for more.
        scaleUp:
          policies: [{type: Pods, value: 2, periodSeconds: 120}]
        scaleDown:
          stabilizationWindowSeconds: 600
  # Each threshold is for one pod, and the trigger that wants more pods wins.
  triggers:
    - type: prometheus
      name: waiting
      metadata:
        serverAddress: &prometheus http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(sightserve:num_requests_waiting{job="sightserve/sightserve-pool"}[1m]))
        threshold: "4"
        ignoreNullValues: "false" # pods that are not scraped must not pass for idle ones
    # Pods that are busy but keep up have no queue, and should stay.
    - type: prometheus
      name: running
      metadata:
        serverAddress: *prometheus
        query: sum(avg_over_time(sightserve:num_requests_running{job="sightserve/sightserve-pool"}[1m]))
        threshold: "8"
        ignoreNullValues: "false"
