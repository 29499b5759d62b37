apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-gateway
spec:
  template:
    spec:
      containers:
        - name: draftwire
          env:
            - name: DRAFTWIRE_API_KEY
              valueFrom:
                secretKeyRef: {name: draftwire-api-key, key: key}
            - {name: DRAFTWIRE_SSL_CERTFILE, value: /tls/tls.crt}
            - {name: DRAFTWIRE_SSL_KEYFILE, value: /tls/tls.key}
          readinessProbe:
            httpGet: {scheme: HTTPS}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: mtls, mountPath: /mtls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: draftwire-tls}
        - name: mtls
          secret: {secretName: draftwire-gateway-mtls}
