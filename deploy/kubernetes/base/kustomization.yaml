# Two gateways, two targets and a drafter, each worker on a GPU. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: draftwire

labels:
  - pairs:
      app.kubernetes.io/name: draftwire
    includeSelectors: true

resources:
  - namespace.yaml
  - gateway.yaml
  - target.yaml
  - draft.yaml
  - network-policy.yaml

patches:
  - path: every-pod.yaml
    target: {kind: Deployment}
  - path: every-worker.yaml
    target: {kind: Deployment, name: draftwire-(target|draft)}

# The environment of every service, so any DRAFTWIRE_* or OTEL_* variable can go here.
configMapGenerator:
  - name: draftwire
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - DRAFT=auto
      # Not auto, so that a missing GPU is an error and not a slow server.
      - DRAFTWIRE_DEVICE=cuda
