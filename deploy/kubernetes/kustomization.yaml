apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# secret.yaml is left out, so that applying these never overwrites your secrets.
resources:
  - configmap.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
images:
  - name: ratelimit-grpc
    newName: ratelimit-grpc # Where you pushed the image.
