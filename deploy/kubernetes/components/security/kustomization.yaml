# Goes on top of the base or of any overlay. docs/kubernetes.md lists the Secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: draftwire
    behavior: merge
    literals:
      - DRAFTWIRE_MTLS_CERTFILE=/mtls/tls.crt
      - DRAFTWIRE_MTLS_KEYFILE=/mtls/tls.key
      - DRAFTWIRE_MTLS_CA_CERTS=/mtls/ca.crt

patches:
  - path: gateway.yaml
    target: {kind: Deployment, name: draftwire-gateway}
  - path: target.yaml
    target: {kind: Deployment, name: draftwire-target}
  - path: draft.yaml
    target: {kind: Deployment, name: draftwire-draft}
