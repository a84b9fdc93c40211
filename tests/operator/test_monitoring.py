"""The chart's monitors, alerts and Grafana dashboard, checked by the real promtool and against real workers."""

import json
import re
import shutil
import urllib.request

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from rljob_api.protocol import METRICS_ROUTE
from rljob_operator.controller import metrics
from rljob_operator.jobs.names import Key
from tests.algorithms.toy import toy_spec
from tests.operator.harness import CHART
from tests.support.cluster.client import run
from tests.support.cluster.programs import program, unavailable
from tests.support.jobs import start_job
from tests.support.tiny import tiny_model

EVERYTHING = "monitoring.podMonitors=true,monitoring.alerts.enabled=true,monitoring.grafana.enabled=true"


def render(*arguments):
    text = run(program("helm"), "template", "rljob", CHART, "-n", "system", "--set=installCRD=false", *arguments).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def promtool(*arguments):
    # conda-forge's Prometheus comes without it.
    path = shutil.which("promtool") or unavailable("promtool is not on the PATH; Debian's `prometheus` package has it")
    return run(path, *arguments).stdout


@pytest.fixture(scope="module")
def chart():
    return render("--set", EVERYTHING)


@pytest.fixture(scope="module")
def rules(chart, tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "rules.yaml"
    path.write_text(yaml.safe_dump(chart["PrometheusRule", "rljob"]["spec"]))
    return path


@pytest.fixture(scope="module")
def grafana_queries(chart):
    board = json.loads(chart["ConfigMap", "rljob-grafana"]["data"]["rljob.json"])
    queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    variables = [each["query"] for each in board["templating"]["list"] if each["type"] == "query"]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", query)[1] for query in variables]
    return [query.replace("$__rate_interval", "5m") for query in queries]


def test_monitoring_is_optional_and_the_dashboard_has_no_credentials():
    objects = render("--set=dashboard.ingress.host=rljob.example")
    assert not {"PodMonitor", "PrometheusRule"} & {kind for kind, _ in objects}
    pod = objects["Deployment", "rljob-dashboard"]["spec"]["template"]["spec"]
    assert (pod["automountServiceAccountToken"], pod.get("serviceAccountName")) == (False, None)
    assert objects["Ingress", "rljob-dashboard"]["spec"]["tls"] == [{"hosts": ["rljob.example"]}]


def test_promtool_accepts_the_rules_and_the_grafana_queries(rules, grafana_queries, tmp_path):
    as_rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(grafana_queries)]
    (tmp_path / "queries.yaml").write_text(yaml.safe_dump({"groups": [{"name": "grafana", "rules": as_rules}]}))
    assert promtool("check", "rules", "--lint-fatal", rules, tmp_path / "queries.yaml").count("SUCCESS") == 2


def test_each_alert_fires_when_it_should_and_only_then(rules):
    job = 'namespace="team", rljob="job"'
    step, reward = f'rljob_trainer_step{{{job}, index="0"}}', f'rljob_trainer_metric{{{job}, index="0", name="reward"}}'
    restarts = f'rljob_restarts_total{{{job}, role="trainer", cause="Killed"}}'
    cases = [
        ("RLJobStalled", step, "0+1x20 20x40", 1),
        ("RLJobStalled", step, "0+1x60", 0),
        ("RLJobStalled", step, "_x50 0x10", 0),  # it has only just started
        ("RLJobStalled", step, "7x50 stale", 0),  # it was suspended
        ("RLJobRestarting", restarts, "_x30 1x9 2x9 3x10", 1),
        ("RLJobRestarting", restarts, "5x30 6x30", 0),
        ("RLJobRewardCollapsed", reward, "0.8x25 0.1x35", 1),
        ("RLJobRewardCollapsed", reward, "-1x25 -4x35", 1),
        ("RLJobRewardCollapsed", reward, "0.8x25 0.7x35", 0),
        ("RLJobRewardCollapsed", reward, "0.02x25 -0.02x35", 0),
        ("RLJobOperatorDown", "rljob_leader", "1x30 0x30", 1),
        ("RLJobOperatorDown", "rljob_leader", "1x60", 0),
        ("RLJobReconcileErrors", "rljob_reconcile_errors_total", "0+1x60", 1),
        ("RLJobReconcileErrors", "rljob_reconcile_errors_total", "0x30 3x30", 0),
    ]
    tests = [
        {
            "name": f"{alert} on {values}",
            "interval": "1m",
            "input_series": [{"series": series, "values": values}],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)',
                    "eval_time": "60m",
                    "exp_samples": [{"labels": "{}", "value": firing}],
                }
            ],
        }
        for alert, series, values, firing in cases
    ]
    rules.with_name("tests.yaml").write_text(yaml.safe_dump({"rule_files": [rules.name], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", rules.with_name("tests.yaml"))


def test_workers_are_scraped_through_the_operator(chart, tmp_path):
    (endpoint,) = chart["PodMonitor", "rljob-workers"]["spec"]["podMetricsEndpoints"]
    rules = [{key.replace("Label", "_label"): value for key, value in rule.items()} for rule in endpoint["relabelings"]]
    pod = {"namespace": "team", "pod_name": "job-trainer-2-0", "pod_ready": "true", "pod_label_rljob_dev_job": "job"}
    pod |= {"pod_label_rljob_dev_role": "trainer", "pod_label_rljob_dev_index": "0"}
    target = {
        "targets": ["127.0.0.1:8000"],
        "labels": {f"__meta_kubernetes_{key}": value for key, value in pod.items()},
    }
    config = {"scrape_configs": [{"job_name": "workers", "static_configs": [target], "relabel_configs": rules}]}
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (found,) = json.loads(
        promtool("check", "service-discovery", "--timeout=8s", tmp_path / "prometheus.yaml", "workers")
    )
    expected = {
        "__address__": "rljob-operator.system.svc:8080",
        "__metrics_path__": "/metrics/team/job/job-trainer-2-0",
    }
    assert found["labels"].items() >= (expected | {"rljob": "job", "role": "trainer", "index": "0"}).items()


def test_every_query_names_metrics_that_are_exported(chart, grafana_queries, operator, team, tmp_path):
    algorithm = {"name": "grpo", "klCoefficient": 0.01}
    actor = tiny_model(tmp_path / "model", chat=False)
    with start_job(toy_spec(tmp_path, actor, algorithm, allocation="hf.d1m1p1+d1m1p1", steps=100_000), tmp_path) as job:
        job.until_step(2)
        texts = [_scrape(job.worker(role).assignment.port, job.token) for role in ("trainer", "generation")]
    team.submit("counted")
    team.until("counted", reason="Scheduling")
    metrics.count_restart(Key("team", "job"), "trainer", "Killed")  # a labelled counter shows only once it has counted
    texts += [operator.get("/metrics"), generate_latest(metrics.RESTARTS).decode()]
    samples = [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]

    rules = chart["PrometheusRule", "rljob"]["spec"]["groups"][0]["rules"]
    exported = {sample.name for sample in samples} | {rule.get("record") for rule in rules}
    for query in [*grafana_queries, *(rule["expr"] for rule in rules)]:
        names = _metric_names(query)
        assert names, query
        assert names <= exported, query
        assert set(re.findall(r'\bname="([^"]+)"', query)) <= {sample.labels.get("name") for sample in samples}, query


def _scrape(port, token):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{METRICS_ROUTE}", headers={"Authorization": f"Bearer {token}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
        return reply.read().decode()


def _metric_names(query):
    """Every word that is not a label, a function, a duration or an operator."""
    bare = re.sub(r"\{[^}]*\}|\[[^]]*\]|\bby \([^)]*\)|\boffset \w+", " ", query)
    return set(re.findall(r"\b[a-z_][\w:]*\b(?!\s*\()", bare)) - {"and", "or"}
