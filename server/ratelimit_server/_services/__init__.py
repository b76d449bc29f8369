"""Translates between protobuf messages and the engine, one file for each service."""

from ratelimit_server._services.sites import costs_of, matching_rules, path_readings, plan_visit
from ratelimit_server._services.table import METHODS, SERVICES

__all__ = ["METHODS", "SERVICES", "costs_of", "matching_rules", "path_readings", "plan_visit"]
