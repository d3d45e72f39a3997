"""The Kubernetes and Compose files build, and agree with the server and with each other."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from advantaged.cli.serve import serve
from advantaged.client import GAE, AuthenticationError, Client
from advantaged.server.settings import Limits, Settings
from tests.support.certificates import make_certificates
from tests.support.namespaces import Cluster
from tests.support.problems import plain_rollout
from tests.support.servers import ADVANTAGED, Server, http_get

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PAGE = (ROOT / "docs/deployment.md").read_text()
PORTS = {"grpc": Settings.port, "metrics": Settings.metrics_port}
OPERATORS = "PodMonitor", "PrometheusRule"
# The two allowances, and as much again for messages on their way, the maths and Python.
MEMORY_BYTES = 4 * Limits.max_buffer_bytes


def run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def parse_yaml(text):
    return [json.loads(line) for line in run("yq", "-o=json", "-I=0", stdin=text).splitlines()]


def build(directory):
    return {item["kind"]: item for item in parse_yaml(run("kustomize", "build", directory))}


def pod_and_container(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container


@pytest.fixture(scope="module")
def base():
    return build(DEPLOY / "kubernetes/base")


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """The one that the docs tell an operator to write."""
    directory = shutil.copytree(DEPLOY / "kubernetes", tmp_path_factory.mktemp("deploy") / "copy")
    (directory / "mine").mkdir(exist_ok=True)
    (text,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
    (directory / "mine/kustomization.yaml").write_text(text)
    return build(directory / "mine")


@pytest.fixture(scope="module", params=["base", "overlay"])
def objects(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def services():
    config = run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json")
    return json.loads(config)["services"]


def test_the_manifests_fit_the_kubernetes_schemas(objects, tmp_path):
    built_in = [json.dumps(item) for kind, item in objects.items() if kind not in OPERATORS]
    (tmp_path / "all.yaml").write_text("\n---\n".join(built_in))
    assert run("kubernetes-validate", "--strict", tmp_path / "all.yaml").count(" passed ") == 4


def test_everything_points_at_the_pods_and_the_servers_ports(objects):
    metadata = objects["Deployment"]["spec"]["template"]["metadata"]
    _, container = pod_and_container(objects)
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == PORTS
    assert metadata["annotations"]["prometheus.io/port"] == str(PORTS["metrics"])

    service = objects["Service"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"] == metadata["labels"]
    # With no cluster IP, nothing translates the port.
    assert [(p["port"], p["targetPort"]) for p in service["ports"]] == [(PORTS["grpc"], "grpc")]
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == metadata["labels"]
    scaled = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert scaled["name"] == objects[scaled["kind"]]["metadata"]["name"]


def test_the_pod_is_confined_and_leaves_the_server_room(objects):
    pod, container = pod_and_container(objects)
    user = pod["securityContext"]
    assert f"USER {user['runAsUser']}:{user['runAsGroup']}\n" in DOCKERFILE
    assert user["runAsNonRoot"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert pod["enableServiceLinks"] is False
    assert pod["terminationGracePeriodSeconds"] > Settings.grace_seconds
    assert int(container["resources"]["limits"]["memory"].removesuffix("Gi")) << 30 >= MEMORY_BYTES


def test_the_overlay_sets_the_image_and_monitors_the_pods(overlay):
    labels = overlay["Deployment"]["spec"]["template"]["metadata"]["labels"]
    monitor = overlay["PodMonitor"]["spec"]
    assert pod_and_container(overlay)[1]["image"].startswith("your.registry/advantaged:")
    assert monitor["selector"]["matchLabels"] == labels
    assert labels[monitor["jobLabel"]] == "advantaged"
    assert [endpoint["port"] for endpoint in monitor["podMetricsEndpoints"]] == ["metrics"]


def test_kube_prometheus_stack_selects_the_monitor_and_the_rules(overlay):
    component = DEPLOY / "kubernetes/prometheus-operator"
    for name in ("pod-monitor.yaml", "rules.yaml"):
        (item,) = parse_yaml((component / name).read_text())
        assert item["metadata"]["labels"] == {"release": "kube-prometheus-stack"}
    assert {overlay[kind]["metadata"]["labels"]["release"] for kind in OPERATORS} == {"monitoring"}
    (alerts,) = parse_yaml((DEPLOY / "prometheus/alerts.yml").read_text())
    # The YAML tools add blank lines to folded expressions.
    copy, original = (
        json.dumps(rules, sort_keys=True).replace("\\n", "")
        for rules in (overlay["PrometheusRule"]["spec"], alerts)
    )
    assert copy == original, "run `make rules`"


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_a_wildcard_host_serves_both_ports_on_ipv4_and_ipv6(host):
    with Cluster() as cluster:
        pod = cluster.host()
        with Server(f"--host={host}", prefix=pod.prefix) as server:
            metrics_port = urlsplit(server.metrics_url).port
            for ip in ("127.0.0.1", "[::1]"):
                assert pod.call(http_get, f"http://{ip}:{metrics_port}/healthz") == "SERVING\n"
                assert run(*pod.prefix, *ADVANTAGED, "health", f"{ip}:{server.port}") == "SERVING\n"


def test_a_server_set_up_like_the_secure_pod_is_closed_and_passes_its_probes(overlay, tmp_path):
    certificates = make_certificates(tmp_path)
    secrets = {
        "advantaged-tls": {
            "tls.crt": certificates.server.read_text(),
            "tls.key": certificates.server_key.read_text(),
        },
        "advantaged-tokens": {"tokens": "secret\n"},
    }
    pod, container = pod_and_container(overlay)
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for volume in (volume for volume in pod["volumes"] if "secret" in volume):
        directory = Path(f"{tmp_path}{mounts[volume['name']]}")
        directory.mkdir(parents=True)
        for key, content in secrets[volume["secret"]["secretName"]].items():
            (directory / key).write_text(content)
    env = {item["name"]: re.sub("^/", f"{tmp_path}/", item["value"]) for item in container["env"]}

    with Server(env=env) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            get = container[probe]["httpGet"]
            assert get["port"] == "metrics"
            assert http_get(server.metrics_url.replace("/metrics", get["path"])) == "SERVING\n"
        with Client(server.address, tls_ca=certificates.ca, token="secret") as client:
            assert client.compute(plain_rollout(4, 2), GAE()).advantages.shape == (4, 2)
        stranger = Client(server.address, tls_ca=certificates.ca)
        with stranger, pytest.raises(AuthenticationError):
            stranger.compute(plain_rollout(4, 2), GAE())


def test_every_variable_is_one_that_the_server_reads():
    files = [path for path in DEPLOY.rglob("*") if path.is_file()]
    text = "".join([DOCKERFILE, PAGE, *(path.read_text() for path in files)])
    used = set(re.findall(r"ADVANTAGED_\w+", text))
    assert used
    assert used <= {option.envvar for option in serve.params}


def test_the_image_exposes_the_servers_ports():
    assert "EXPOSE {grpc} {metrics}\n".format(**PORTS) in DOCKERFILE


def test_compose_publishes_on_loopback_only(services):
    ports = [port for service in services.values() for port in service["ports"]]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_compose_runs_replicas_that_prometheus_finds(services):
    replicas = services["advantaged"]
    assert Path(replicas["build"]["context"]).samefile(ROOT)
    assert replicas["deploy"]["replicas"] > 1
    assert [(p["target"], p.get("published")) for p in replicas["ports"]] == [(PORTS["grpc"], None)]
    assert int(replicas["deploy"]["resources"]["limits"]["memory"]) >= MEMORY_BYTES

    (volume,) = services["prometheus"]["volumes"]
    (config,) = parse_yaml(Path(volume["source"], "prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    (lookup,) = job["dns_sd_configs"]
    assert job["job_name"] == "advantaged"
    assert (lookup["names"], lookup["port"]) == (["advantaged"], PORTS["metrics"])


def test_compose_gives_grafana_the_dashboard_and_prometheus(services):
    grafana = services["grafana"]
    files = {volume["target"]: Path(volume["source"]).read_text() for volume in grafana["volumes"]}
    (sources,) = parse_yaml(files["/etc/grafana/provisioning/datasources/advantaged.yaml"])
    (dashboards,) = parse_yaml(files["/etc/grafana/provisioning/dashboards/advantaged.yaml"])
    port = services["prometheus"]["ports"][0]["target"]
    assert sources["datasources"][0]["url"] == f"http://prometheus:{port}"
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert str(Path(home).parent) == dashboards["providers"][0]["options"]["path"]
    assert json.loads(files[home])["panels"]
