"""Every private name that tests use. When a module moves, only this file follows it."""

# ruff: noqa: F401

from ratelimit._address import DEFAULT_ADDRESS
from ratelimit._algorithms.sliding_log import step
from ratelimit._algorithms.step import BLOCK, FORCE, LATEST, LOOK, MAX_USED, REFUND, TAKE, UNBLOCK, UNDO, Mode
from ratelimit._calendar import zone_named
from ratelimit._charges import MAX_CHARGES, Charge, Group, Limit, Vote
from ratelimit._keys import MAX_KEY_BYTES, check_key
from ratelimit._memory import MemoryStore
from ratelimit._receipts import Action, Receipt, Standing
from ratelimit._rule import ALGORITHM_NAMES, UNLIMITED, build_rule, calendar_rule, concurrency_rule
from ratelimit._runtime import ASYNCIO, BLOCKING, finish
from ratelimit._time import SECOND
from ratelimit._waiting import waiting
from ratelimit._wire import MAX_BATCH_ITEMS
from ratelimit.redis._batcher import MAX_BATCH
from ratelimit.redis._url import parse_location
from ratelimit_client._connection import _is_loopback
from ratelimit_server import _dispatcher as dispatcher_module
from ratelimit_server import _extras as extras_module
from ratelimit_server import _http_listener as http_listener_module
from ratelimit_server import _method as method_module
from ratelimit_server import _server as server_module
from ratelimit_server import _yaml as yaml_module
from ratelimit_server._access import find_token
from ratelimit_server._cli import app
from ratelimit_server._config import LimiterConfig, Settings, load_settings
from ratelimit_server._dispatcher import MAX_MESSAGE_BYTES
from ratelimit_server._envoy.rls_pb2 import RateLimitRequest, RateLimitResponse, Unit
from ratelimit_server._envoy.rule_files import load_rules
from ratelimit_server._envoy.rules import EnvoySettings
from ratelimit_server._envoy.service import MAX_ENTRIES
from ratelimit_server._errors import ConfigError, StartError
from ratelimit_server._exposition import Exposition
from ratelimit_server._fast import connection, decisions, framing, listener
from ratelimit_server._http_listener import MAX_BODY_BYTES
from ratelimit_server._limit_text import parse_limit
from ratelimit_server._logs import FORMATS
from ratelimit_server._method import Scope
from ratelimit_server._metrics import DENIED, Metrics
from ratelimit_server._reload import _POLLS_PER_RETRY, Reloader
from ratelimit_server._reservation_id import ReservationId
from ratelimit_server._server import _OVERRIDE_INTERVAL, STOP_GRACE, Server
from ratelimit_server._services import METHODS
from ratelimit_server._sockets import check_free, reserved
from ratelimit_server._tls import bears_name
from ratelimit_server._yaml import MAX_DEPTH, MAX_FILE_BYTES
