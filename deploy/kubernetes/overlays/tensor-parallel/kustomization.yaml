# Each target on two GPUs of one node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

patches:
  - path: target.yaml
    target: {kind: Deployment, name: draftwire-target}
