apiVersion: v2
name: ratelimit
description: A gRPC rate-limit server that counts in your Redis
type: application
version: 0.1.0
appVersion: 0.1.0
# The disruption budget is policy/v1.
kubeVersion: ">=1.21.0-0"
