apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
labels:
  - pairs:
      app.kubernetes.io/name: advantaged
    includeSelectors: true
images:
  # Build the image, push it to a registry of yours, and name it here or in an overlay.
  - name: advantaged
    newName: registry.example/advantaged
    newTag: 0.2.0
