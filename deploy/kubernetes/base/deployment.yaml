apiVersion: apps/v1
kind: Deployment
metadata:
  name: advantaged
spec:
  # No `replicas`: the autoscaler owns that number, and each apply would reset it.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        prometheus.io/path: /metrics
    spec:
      # A Service named advantaged with a cluster IP would set ADVANTAGED_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: advantaged
      containers:
        - name: advantaged
          image: advantaged
          env:
            - name: ADVANTAGED_LOG_FORMAT
              value: json
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9464
          # HTTP, because Kubernetes' gRPC probe cannot speak TLS.
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # For one worker at the default limits. No CPU limit: throttling would show as latency.
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        # Where several workers share their metrics.
        - name: tmp
          emptyDir:
            medium: Memory
            sizeLimit: 64Mi
