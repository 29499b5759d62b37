apiVersion: v1
kind: Namespace
metadata:
  name: draftwire
  labels:
    pod-security.kubernetes.io/enforce: restricted
