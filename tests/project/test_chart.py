"""The Helm chart, as the real helm renders it. No cluster runs it: a process stands in for each pod."""

import http.client
import json
import os
import re
import runpy
import shlex
import shutil
import ssl
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
import yaml

from ratelimit_client import TLS, Client
from tests.support.documented import STOP_GRACE
from tests.support.files import IMAGE_VARIABLES, ROOT
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.server import COMMAND, clean_environment
from tests.support.tls import PrivateCA

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "ratelimit"
PAGE = (ROOT / "docs" / "operating" / "deploy.md").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TOKENS = {"use-token": "for-use", "admin-token": "for-admin"}
SHOP = ROOT / "examples" / "envoy"
SECURED = {
    "redis": {
        "url": "rediss://redis:6379/0",
        "passwordSecret": {"name": "redis", "key": "redis-password"},
        "caSecret": {"name": "authority"},
    },
    "tls": {"secretName": "served"},
}
SCHEDULING = {
    "nodeSelector": {"disk": "ssd"},
    "tolerations": [{"key": "edge", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
}
EVERYTHING = {
    **SECURED,
    **SCHEDULING,
    "tls": {"secretName": "served", "clientCASecret": {"name": "authority"}},
    "fullnameOverride": "limits",
    "image": {"repository": "r.example/rl", "tag": "7", "pullPolicy": "Always", "pullSecrets": ["pull"]},
    "replicas": 3,
    "secretName": "mine",
    "envoyRules": {"shop": (SHOP / "rules.yaml").read_text()},
    "dashboard": {"enabled": True},
    "drainDelaySeconds": 300,
    "readinessProbe": {"failureThreshold": 1},
    "resources": {"limits": {"cpu": 2}},
    "extraEnv": [{"name": "RATELIMIT_WORKERS", "value": "2"}],
    "extraVolumes": [{"name": "more", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
    "podAnnotations": {"prometheus.io/scrape": "false"},
    "podLabels": {"team": "edge"},
}


def require(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {program}; see scripts/ensure-helm.sh")


@pytest.fixture(autouse=True)
def _helm():
    require("helm")


def helm(*arguments, values=None):
    command = ["helm", *arguments, "--values=-"]
    given = json.dumps(values or {})
    return subprocess.run(command, input=given, capture_output=True, text=True, timeout=PATIENCE, check=False)


def objects_in(text):
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text) if one}


def render(values=None, *flags, release="ratelimit"):
    done = helm("template", release, CHART, *flags, values=values)
    assert done.returncode == 0, done.stderr
    return objects_in(done.stdout)


class Pod:
    """Does a kubelet's work below `directory`: lays out the volumes, and runs the container's command."""

    def __init__(self, objects, secrets, directory):
        self.spec = objects["Deployment", "ratelimit"]["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.secrets, self.directory = secrets, directory
        self.ports = {port["name"]: free_port() for port in self.container["ports"]}
        self.mounts = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        self.mounts.pop("tmp")
        self.mount(objects)

    def mount(self, objects):
        """As the kubelet does it: each file is a link through `..data`, which changes in one step."""
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for name, path in self.mounts.items():
            root = Path(self.moved(path))
            version = root / f"..{os.urandom(4).hex()}"
            version.mkdir(parents=True)
            files = self.files_of(volumes[name], objects)
            for file, text in files.items():
                (version / file).write_text(self.moved(text))
            (root / "..next").symlink_to(version.name)
            (root / "..next").replace(root / "..data")
            for file in files.keys() - {link.name for link in root.iterdir()}:
                (root / file).symlink_to(f"..data/{file}")

    def files_of(self, volume, objects):
        if "configMap" in volume:
            return objects["ConfigMap", volume["configMap"]["name"]]["data"]
        secret = self.secrets[volume["secret"]["secretName"]]
        return {item["path"]: secret[item["key"]] for item in volume["secret"].get("items", [])} or secret

    def moved(self, text):
        for port in self.container["ports"]:
            text = text.replace(f"0.0.0.0:{port['containerPort']}", f"127.0.0.1:{self.ports[port['name']]}")
        return re.sub("|".join(self.mounts.values()), lambda mount: f"{self.directory}{mount[0]}", text)

    def value_of(self, variable):
        if "value" in variable:
            return self.moved(variable["value"])
        source = variable["valueFrom"]["secretKeyRef"]
        return self.secrets[source["name"]][source["key"]]

    @contextmanager
    def running(self):
        command = [COMMAND, *map(self.moved, self.container["args"])]
        variables = {variable["name"]: self.value_of(variable) for variable in self.container["env"]}
        environment = clean_environment() | IMAGE_VARIABLES | variables
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as self.process:
            try:
                assert self.process.stdout.readline().startswith("listening on")
                eventually(lambda: self.probe("readinessProbe") == 200, "readiness", pause=0.05)
                assert self.probe("livenessProbe") == 200
                yield self
            finally:
                self.process.kill()  # Spares the wait for drain_delay.

    def probe(self, name):
        probe = self.container[name]["httpGet"]
        return self.http(probe["path"], port=probe["port"], scheme=probe.get("scheme", "HTTP"))[0]

    def http(self, path, body=None, port="http", scheme="HTTP", token=None):
        """Like the kubelet, it neither verifies a certificate nor shows one."""
        options = {"context": ssl._create_unverified_context()} if scheme == "HTTPS" else {}
        connect = getattr(http.client, f"{scheme}Connection")
        headers = {"content-type": "application/json"} | (
            {"authorization": f"Bearer {token}"} if token else {}
        )
        with closing(connect("127.0.0.1", self.ports[port], timeout=PATIENCE, **options)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def client(self, token=TOKENS["use-token"], **options):
        return Client(
            f"127.0.0.1:{self.ports['grpc']}", token=token, timeout=PATIENCE, fail="closed", **options
        )


@pytest.fixture
def authority(tmp_path):
    return PrivateCA(tmp_path)


@pytest.fixture
def secrets(authority):
    served = {"tls.crt": authority.cert_file, "tls.key": authority.key_file}
    with RedisServer() as redis:
        yield {
            "ratelimit": TOKENS | {"store": redis.url},
            "served": {key: Path(file).read_text() for key, file in served.items()},
            "authority": {"ca.crt": Path(authority.ca_file).read_text()},
            "redis": {"redis-password": "p@ss/word"},
        }


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_passes_lint(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rendered_files_are_fresh():
    for file, text in runpy.run_path(ROOT / "scripts" / "render_manifests.py")["rendered"]().items():
        assert file.read_text() == text, "change the chart, then run `python scripts/render_manifests.py`"


@pytest.mark.parametrize(
    ("folder", "values"), [("kubernetes", {}), ("kubernetes-tls", {"tls": {"secretName": "ratelimit-tls"}})]
)
def test_kustomize_builds_what_the_chart_renders(folder, values):
    require("kubectl")
    built = subprocess.check_output(["kubectl", "kustomize", DEPLOY / folder], text=True, timeout=PATIENCE)
    ours, theirs = render(values), objects_in(built)
    for objects in ours, theirs:  # A patch puts its items first.
        pod = objects["Deployment", "ratelimit"]["spec"]["template"]["spec"]
        for items in pod["volumes"], pod["containers"][0]["env"], pod["containers"][0]["volumeMounts"]:
            items.sort(key=lambda item: item["name"])
    assert ours == theirs


def test_the_chart_and_envoy_gateways_values_name_this_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == PROJECT["version"]
    values = yaml.safe_load((DEPLOY / "helm" / "envoy-gateway-values.yaml").read_text())
    assert values["global"]["images"]["ratelimit"]["image"].endswith("/{name}:{version}".format(**PROJECT))


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_two_pods_share_one_limit(request, store, secrets, tmp_path):
    if store == "postgres":
        secrets = secrets | {"ratelimit": TOKENS | {"store": request.getfixturevalue(store).url}}
    objects = render()
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        pods = [stack.enter_context(Pod(objects, secrets, tmp_path / name).running()) for name in "ab"]
        clients = [stack.enter_context(pod.client()) for pod in pods]
        verdicts = list(pool.map(lambda client: client.keyed("login").take("ann"), clients * 6))
    assert sum(verdict.allowed for verdict in verdicts) == 5


def test_a_stopping_pod_is_alive_and_answers_but_is_not_ready(secrets, tmp_path):
    with Pod(render({"drainDelaySeconds": 300}), secrets, tmp_path).running() as pod, pod.client() as client:
        assert pod.spec["terminationGracePeriodSeconds"] > 300 + STOP_GRACE
        pod.process.terminate()
        eventually(lambda: pod.probe("readinessProbe") == 503, "readiness to end")
        assert pod.probe("livenessProbe") == 200
        assert client.keyed("api").take("ann").allowed


@pytest.mark.parametrize("mutual", [False, True], ids=["TLS", "mutual TLS"])
def test_a_pod_with_tls_counts_in_a_redis_with_tls_and_a_password(mutual, secrets, authority, tmp_path):
    with RedisServer("--tls-auth-clients", "no", tls=authority, password="p@ss/word") as redis:
        flags = [f"--set=redis.url=rediss://{redis.address}/0?client_name=pod"]
        flags += ["--set=tls.clientCASecret.name=authority"] * mutual
        pod = Pod(render(SECURED, *flags), secrets | {"ratelimit": TOKENS}, tmp_path)
        pair = {"cert": authority.cert_file, "key": authority.key_file} if mutual else {}
        with pod.running(), pod.client(tls=TLS(ca=authority.ca_file, **pair)) as client:
            assert client.keyed("login").take("ann").allowed
            assert redis.client.keys("ratelimit:*")
            assert pod.http("/metrics", scheme="HTTPS")[0] == 200
            with pod.client(tls=TLS(ca=authority.ca_file)) as without_certificate:
                assert without_certificate.keyed("login").take("ann").allowed is not mutual


def test_a_pod_without_tokens_needs_no_secret(secrets, tmp_path):
    objects = render({"tokens": [], "redis": {"url": secrets["ratelimit"]["store"]}})
    with Pod(objects, {}, tmp_path).running() as pod, pod.client(token=None) as client:
        assert client.keyed("login").take("ann").allowed


def test_envoys_rules_are_served_to_a_token_of_their_domain_and_reload(secrets, tmp_path):
    tokens = [{"key": "use-token", "role": "use", "domains": ["shop"]}]
    tokens += [{"key": "admin-token", "role": "admin", "limiters": ["search"]}]
    rules = (SHOP / "rules.yaml").read_text()

    def objects(text):
        return render(
            {"tokens": tokens, "envoyRules": {"shop": text}}, f"--set-file=config={SHOP}/limits.yaml"
        )

    def ask(token):
        request = {"domain": "shop", "descriptors": [{"entries": [{"key": "user", "value": "ann"}]}]}
        return pod.http("/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit", request, token=token)

    def limit():
        return json.loads(ask(TOKENS["use-token"])[1])["statuses"][0]["currentLimit"]["requestsPerUnit"]

    with Pod(objects(rules), secrets, tmp_path).running() as pod:
        assert limit() == 3
        assert (ask(None)[0], ask(TOKENS["admin-token"])[0]) == (401, 403)
        pod.mount(objects(rules.replace("requests_per_unit: 3", "requests_per_unit: 9")))
        eventually(lambda: limit() == 9, "the reload", pause=0.05)


@pytest.mark.parametrize("start", ["", "---\n", "# Ours.\n\n---\n", "---\r\n"])
def test_the_configuration_reaches_the_pod_as_it_was_typed(start):
    text = "max_keys: 10_000_000\nlimiters:\n  no: 3/minute # {{ .Values }}\n"
    file = render({"config": start + text})["ConfigMap", "ratelimit"]["data"]["limits.yaml"]
    assert file.endswith(text)
    assert list(yaml.safe_load(file)) == ["drain_delay", "log_format", "tokens", "max_keys", "limiters"]


def test_the_dashboard_is_a_config_map_for_grafanas_sidecar():
    dashboard = render({"dashboard": {"enabled": True}})["ConfigMap", "ratelimit-dashboard"]
    assert dashboard["metadata"]["labels"] == {"grafana_dashboard": "1"}
    assert dashboard["data"] == {"ratelimit.json": (DEPLOY / "grafana-dashboard.json").read_text()}


def test_two_releases_share_no_name_and_no_pod():
    one, other = render(), render(release="edge")
    assert not one.keys() & other.keys()
    assert other["Service", "edge-ratelimit"]["spec"]["selector"] == {
        "app.kubernetes.io/name": "edge-ratelimit"
    }
    assert json.dumps(list(other.values())).replace("edge-", "") == json.dumps(list(one.values()))


def test_the_values_reach_the_pod():
    deployment = render(EVERYTHING)["Deployment", "limits"]["spec"]
    metadata, pod = deployment["template"]["metadata"], deployment["template"]["spec"]
    (container,) = pod["containers"]
    assert deployment["replicas"] == 3
    assert metadata["labels"] == {"app.kubernetes.io/name": "limits", "team": "edge"}
    assert metadata["annotations"]["prometheus.io/scrape"] == "false"
    assert {key: pod[key] for key in SCHEDULING} == SCHEDULING
    assert pod["imagePullSecrets"] == [{"name": "pull"}]
    assert {"name": "secrets", "secret": {"secretName": "mine"}} in pod["volumes"]
    assert (container["image"], container["imagePullPolicy"]) == ("r.example/rl:7", "Always")
    assert container["readinessProbe"]["failureThreshold"] == 1
    assert container["resources"]["limits"] == {"cpu": 2, "memory": "1Gi"}
    assert container["env"][-1:] == EVERYTHING["extraEnv"]
    assert container["volumeMounts"][-1:] == EVERYTHING["extraVolumeMounts"]
    assert [one["name"] for one in container["volumeMounts"]] == [one["name"] for one in pod["volumes"]]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 3}, "replica"),
        ({"replicas": "many"}, "replicas"),
        ({"tls": {"secret": "served"}}, "secret"),
        ({"redis": {"passwordSecret": {"nmae": "redis"}}}, "nmae"),
        ({"readinessProbe": {"period": 1}}, "period"),
        ({"resources": {"limit": {}}}, "limit"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"tokens": [{"key": "a", "role": "root"}]}, "role"),
        ({"tokens": [{"key": "a, role: admin", "role": "use"}]}, "key"),
        ({"tokens": None}, "tokens"),
        ({"drainDelaySeconds": 301}, "drainDelaySeconds"),
        ({"envoyRules": {"shop": {"domain": "shop"}}}, "shop"),
        ({"config": {"limiters": {"api": "1/s"}}}, "config"),
        ({"config": "limiters: ["}, "config is not a YAML mapping"),
        ({"config": "{limiters: {api: 1/s}}"}, "on a line of its own"),
        ({"config": "store: memory"}, "config cannot have `store`: set redis.url"),
        ({"config": "tls_cert: cert.pem"}, "set tls.secretName"),
        ({"config": ""}, "nothing to serve"),
        ({"redis": {"url": "redis:6379"}}, "url"),
        ({"redis": {"url": "redis://:hunter2@redis"}}, "holds a password"),
        ({"redis": {"url": "redis://:hunter2/a+b=@redis"}}, "holds a password"),
        ({"redis": {"url": "redis://ann@corp:hunter2@redis"}}, "holds a password"),
        ({"config": "snapshot: /tmp/usage"}, "the pods count in a shared store"),
        ({"config": "tls_client_san: envoy\nlimiters: {api: 1/s}"}, "needs tls.clientCASecret"),
        ({"redis": {"url": "redis+sentinel://a:1/main?sentinel_password=hunter2"}}, "holds a password"),
        ({"redis": {"passwordSecret": {"name": "redis"}}}, "needs redis.url"),
        ({"redis": {"url": "redis://redis", "caSecret": {"name": "authority"}}}, "starts with rediss"),
        ({"tls": {"clientCASecret": {"name": "authority"}}}, "needs tls.secretName"),
        ({"podLabels": {"app.kubernetes.io/name": "other"}}, "podLabels cannot have"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, named):
    done = helm("template", "ratelimit", CHART, values=values)
    assert done.returncode != 0
    assert re.search(rf"\b{re.escape(named)}\b", done.stderr), done.stderr
    assert "hunter2" not in done.stderr


def test_the_page_lists_every_value():
    listed = {
        name.partition(".")[0]
        for name in re.findall(r"`([\w.]+)`", "".join(re.findall(r"(?m)^\|.*?\|", PAGE)))
    }
    assert yaml.safe_load((CHART / "values.yaml").read_text()).keys() <= listed


def test_the_pages_commands_render(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = re.findall(r"(?m)^helm upgrade --install ratelimit (.*)", PAGE.replace("\\\n", ""))
    assert commands
    for command in commands:
        done = helm("template", "ratelimit", *shlex.split(command))
        assert done.returncode == 0, done.stderr
