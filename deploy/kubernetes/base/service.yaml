apiVersion: v1
kind: Service
metadata:
  name: advantaged
spec:
  # Headless: the name resolves to every ready pod, and the clients balance their streams.
  clusterIP: None
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
