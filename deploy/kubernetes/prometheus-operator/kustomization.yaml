# For a Prometheus run by its operator, which does not read the pods' scrape annotations.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
  - rules.yaml
