"""Envoy's rules from a management server, as Envoy Gateway sends them."""
