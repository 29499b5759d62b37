# The base, with TLS and an API key for clients and mutual TLS between the services.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/security]
