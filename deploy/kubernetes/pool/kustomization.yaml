# As many servers as the queue asks for. Needs KEDA and the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sightserve
nameSuffix: -pool
resources: [../base, scaling.yaml]
# components: [../gpu]
labels:
  - pairs: {app.kubernetes.io/instance: pool}
    includeSelectors: true
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: sightserve
      spec:
        template:
          spec:
            containers:
              - name: server
                env:
                  # Uploads are refused, since one pod alone would have them, and only until it is removed.
                  - {name: SIGHTSERVE_STORAGE_MB, value: "0"}
