# Phi-3.5-Vision on one NVIDIA GPU for each pod.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - {name: .*sightserve, newTag: cuda}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: sightserve
      spec:
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: server
                args: [serve, phi-3.5-vision, --device, cuda]
                resources:
                  requests: {cpu: "4", memory: 24Gi}
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
