apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: advantaged
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: advantaged
