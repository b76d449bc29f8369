apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The manifests of ../kubernetes with TLS on. The certificate is the Secret `ratelimit-tls`.
resources:
  - ../kubernetes
patches:
  - path: deployment.yaml
