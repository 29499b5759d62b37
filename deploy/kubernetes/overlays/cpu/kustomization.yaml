# No GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

configMapGenerator:
  - name: draftwire
    behavior: merge
    literals: [DRAFTWIRE_DEVICE=cpu]

patches:
  - path: every-worker.yaml
    target: {kind: Deployment, name: draftwire-(target|draft)}
  - path: target.yaml
    target: {kind: Deployment, name: draftwire-target}
