# Without mutual TLS, a worker serves whoever can reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftwire-workers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: draftwire}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [target, draft]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      ports:
        - port: grpc
