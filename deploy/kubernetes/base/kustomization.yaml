# What single/ and pool/ share. Apply those, not this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
labels:
  - pairs: {app.kubernetes.io/name: sightserve}
    includeSelectors: true
images:
  - name: sightserve
    newName: registry.example/sightserve # where you pushed it
