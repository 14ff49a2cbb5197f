import json
import re

import yaml

from support.programs import ROOT, call, need
from support.server import serving

DEPLOY = ROOT / "deploy"


def test_compose_reads_its_file():
    command = need("docker-compose", "docker-compose"), "--file", DEPLOY / "compose.yaml", "--profile", "monitoring"
    services = yaml.safe_load(call(*command, "config"))["services"]
    assert services.keys() == {"modelpool", "prometheus", "grafana"}
    mounts = [mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert all((ROOT / mount["source"]).is_dir() for mount in mounts)


def test_the_rules_and_the_dashboard_use_live_metrics(tmp_path):
    promtool = need("promtool", "prometheus")
    assert "5 rules found" in call(promtool, "check", "config", DEPLOY / "prometheus/prometheus.yml")
    dashboard = json.loads((DEPLOY / "grafana/dashboards/modelpool.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    call(promtool, "check", "rules", tmp_path / "rules.yml")
    used = set(re.findall(r"modelpool_\w+", " ".join(queries) + (DEPLOY / "prometheus/alerts.yml").read_text()))
    with serving() as server:
        live = set(re.findall(r"^\w+", server.get("/metrics").text, re.MULTILINE))
    assert used
    assert used <= live
