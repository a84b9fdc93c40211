"""Kubernetes' HorizontalPodAutoscaler, and a Prometheus with the chart's monitors and rules."""

import json
import subprocess
from contextlib import contextmanager

import pytest
import yaml

from tests.e2e.marks import SLOW
from tests.e2e.release import NAME
from tests.e2e.tiny_jobs import LINGER, tiny_job
from tests.support.cluster.images import ROOT
from tests.support.cluster.network import with_port
from tests.support.cluster.node import Node
from tests.support.cluster.processes import DIE_WITH_PARENT
from tests.support.cluster.programs import fetch_package
from tests.support.cluster.waiting import wait_for

pytestmark = SLOW
LISTENS = "127.0.0.1:9090"


def test_an_autoscaler_moves_the_fleet(tiny_team):
    """By its limits, since the cluster may have no metrics API."""
    settings = {"allocation": "hf.d1+d1", "generation": {"replicas": 1}, "steps": 200, "hooks": LINGER}
    job = tiny_team.submit(tiny_job("scaled", "grpo", **settings))
    job.trains_on()
    target = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "name": job.name}
    for count in (2, 1):
        spec = {"scaleTargetRef": target, "minReplicas": count, "maxReplicas": count}
        tiny_team.apply(
            {
                "apiVersion": "autoscaling/v2",
                "kind": "HorizontalPodAutoscaler",
                "metadata": {"name": "fleet"},
                "spec": spec,
            }
        )
        job.until(
            f"{count} in service", lambda status, n=count: status["progress"]["metrics"].get("fleet/servers") == n
        )
    assert job.status["restarts"] == 0


def scrape_config(monitor, release):
    """What the Prometheus Operator makes of a PodMonitor. Outside a pod, a Service has only its address."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    service = f"{NAME}-operator.{release.namespace}.svc:8080"
    address = release.cluster.get("service", f"{NAME}-operator", namespace=release.namespace)["spec"]["clusterIP"]
    selector = monitor["spec"]["selector"]
    labels = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    labels += [f"{each['key']} in ({','.join(each['values'])})" for each in selector.get("matchExpressions", ())]
    discovery = {"role": "pod", "kubeconfig_file": str(release.cluster.kubeconfig)}
    own = [
        {"action": "keep", "sourceLabels": ["__meta_kubernetes_pod_container_port_name"], "regex": endpoint["port"]},
        {"sourceLabels": ["__meta_kubernetes_namespace"], "targetLabel": "namespace"},
    ]
    config = {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery | {"selectors": [{"role": "pod", "label": ",".join(labels)}]}],
        "relabel_configs": [*own, *endpoint.get("relabelings", ())],
        "metric_relabel_configs": endpoint.get("metricRelabelings", []),
    }
    return json.loads(json.dumps(config).replace("Label", "_label").replace(service, with_port(address, 8080)))


@contextmanager
def running_prometheus(release, folder):
    if not isinstance(cluster := release.cluster, Node):
        pytest.skip("it must reach the pods, so it needs a cluster of the tests' own")
    server = fetch_package("prometheus") / "bin/prometheus"  # Debian's cannot discover pods
    values = "--set=monitoring.podMonitors=true,monitoring.alerts.enabled=true,monitoring.alerts.restartsPerHour=1"
    text = cluster.helm("template", NAME, ROOT / "charts/rljob", "-n", release.namespace, values).stdout
    objects = list(filter(None, yaml.safe_load_all(text)))
    (rules,) = (each["spec"] for each in objects if each["kind"] == "PrometheusRule")
    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "3s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [scrape_config(each, release) for each in objects if each["kind"] == "PodMonitor"],
    }
    for name, content in (("rules.yaml", rules), ("prometheus.yaml", config)):
        (folder / name).write_text(yaml.safe_dump(content))
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
    with subprocess.Popen(
        [*DIE_WITH_PARENT, *cluster.enter, server, *flags, f"--web.listen-address={LISTENS}"]
    ) as process:
        try:
            yield lambda query: cluster.run(
                "promtool", "query", "instant", f"http://{LISTENS}", query, check=False
            ).stdout.strip()
        finally:
            process.kill()


def test_prometheus_scrapes_a_job_and_fires_an_alert(release, tiny_team, tmp_path):
    job = tiny_team.submit(tiny_job("watched", "sft", steps=200, hooks=LINGER))
    labels = f'namespace="{tiny_team.namespace}", rljob="watched"'
    firing = f'ALERTS{{alertname="RLJobRestarting", alertstate="firing", {labels}}}'
    with running_prometheus(release, tmp_path) as ask:
        job.trains_on()
        wait_for(lambda: ask(f"rljob_trainer_step{{{labels}}} > 1"), "the trainer's steps", 120, interval=2)
        wait_for(lambda: ask("rljob_leader == 1"), "the leading operator", 120, interval=2)
        assert not ask(firing)
        tiny_team.kubectl("delete", "pod", *job.ready_pods("trainer"))
        wait_for(lambda: ask(firing), "the alert", 120, interval=2)
