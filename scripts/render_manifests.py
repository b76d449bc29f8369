"""Writes the files of deploy/ that come from the Helm chart. Needs helm on PATH."""

import subprocess
from pathlib import Path
from typing import Any

import yaml

DEPLOY = Path(__file__).parents[1] / "deploy"
CHART = DEPLOY / "helm" / "ratelimit"
HEADER = "# Rendered from deploy/helm/ratelimit by scripts/render_manifests.py, which overwrites any edit.\n"


def rendered() -> dict[Path, str]:
    """The text that each file should have."""
    names = "configmap.yaml", "deployment.yaml", "disruption-budget.yaml", "service.yaml"
    plain = {name: _template(name) for name in names}
    secured = _template("deployment.yaml", "--set=tls.secretName=ratelimit-tls")
    return {
        **{DEPLOY / "kubernetes" / name: HEADER + text for name, text in plain.items()},
        DEPLOY / "kubernetes-tls" / "deployment.yaml": HEADER + _patch(plain["deployment.yaml"], secured),
        DEPLOY / "grafana-dashboard.json": (CHART / "files" / "grafana-dashboard.json").read_text(),
    }


def _template(name: str, *flags: str) -> str:
    command = ["helm", "template", "ratelimit", str(CHART), f"--show-only=templates/{name}", *flags]
    output = subprocess.check_output(command, text=True)
    _separator, _source, text = output.split("\n", 2)
    return text.strip() + "\n"


def _patch(before: str, after: str) -> str:
    """A patch, and not a whole Deployment, so that it keeps what a user has changed in deploy/kubernetes."""
    old, new = yaml.safe_load(before), yaml.safe_load(after)
    identity = {key: new[key] for key in ("apiVersion", "kind", "metadata")}
    return yaml.safe_dump(identity | _additions(old, new), sort_keys=False)


def _additions(old: Any, new: Any) -> Any:
    """What `new` adds to `old`. The items of a list are matched by name."""
    if isinstance(old, dict):
        return {key: _additions(old.get(key), value) for key, value in new.items() if value != old.get(key)}
    if isinstance(old, list):
        named = {item["name"]: item for item in old}
        changed = (item for item in new if item not in old)
        return [{"name": item["name"]} | _additions(named.get(item["name"]), item) for item in changed]
    return new


if __name__ == "__main__":
    for file, content in rendered().items():
        file.write_text(content)
