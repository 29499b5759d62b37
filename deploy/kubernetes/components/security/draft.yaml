apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-draft
spec:
  template:
    spec:
      containers:
        - name: draftwire
          # The kubelet's own gRPC probe cannot present a certificate.
          startupProbe: &probe
            grpc: null
            exec:
              command:
                - draftwire
                - health
                - --address=127.0.0.1:50053
                - --ssl-server-name=draftwire-draft
                - --ssl-ca-certs=/mtls/ca.crt
                - --ssl-certfile=/mtls/tls.crt
                - --ssl-keyfile=/mtls/tls.key
          readinessProbe: *probe
          volumeMounts:
            - {name: mtls, mountPath: /mtls, readOnly: true}
      volumes:
        - name: mtls
          secret: {secretName: draftwire-draft-mtls}
