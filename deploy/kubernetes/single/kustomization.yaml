# One server with the whole API. Its files and batches outlast the pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sightserve
resources: [../base, volumes.yaml]
# components: [../gpu]
labels:
  - pairs: {app.kubernetes.io/instance: single}
    includeSelectors: true
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: sightserve
      spec:
        replicas: 1
        strategy: {type: Recreate} # a new pod on another node could not mount the volumes
        template:
          spec:
            volumes:
              - {name: models, emptyDir: null, persistentVolumeClaim: {claimName: sightserve-models}}
              - {name: data, emptyDir: null, persistentVolumeClaim: {claimName: sightserve-data}}
