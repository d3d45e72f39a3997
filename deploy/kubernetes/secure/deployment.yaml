apiVersion: apps/v1
kind: Deployment
metadata:
  name: advantaged
spec:
  template:
    spec:
      containers:
        - name: advantaged
          env:
            - name: ADVANTAGED_TLS_CERT
              value: /etc/advantaged/tls/tls.crt
            - name: ADVANTAGED_TLS_KEY
              value: /etc/advantaged/tls/tls.key
            - name: ADVANTAGED_TOKEN_FILE
              value: /etc/advantaged/tokens/tokens
          volumeMounts:
            - name: tls
              mountPath: /etc/advantaged/tls
              readOnly: true
            - name: tokens
              mountPath: /etc/advantaged/tokens
              readOnly: true
      volumes:
        - name: tls
          secret:
            secretName: advantaged-tls
            defaultMode: 0440
        - name: tokens
          secret:
            secretName: advantaged-tokens
            defaultMode: 0440
