apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: advantaged
  labels:
    # kube-prometheus-stack selects by the name of its Helm release.
    release: kube-prometheus-stack
spec:
  # Gives job="advantaged", by which the alerts find the replicas.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: advantaged
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
