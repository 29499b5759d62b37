"""Each kustomization, held against Kubernetes' schemas and our own command line."""

import os
import re
import shutil
import subprocess
from unittest import mock

import kubernetes_validate
import pytest
import yaml

from draftwire.rpc import split_address
from draftwire_cli.main import main
from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("kustomize"), reason="needs kustomize")

MANIFESTS = ROOT / "deploy/kubernetes"
FOLDERS = {each.name: each for each in (MANIFESTS / "base", *MANIFESTS.glob("overlays/*"))}
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


@pytest.fixture(scope="module", params=[*sorted(FOLDERS), "the-manual's"])
def objects(request, tmp_path_factory):
    if not (folder := FOLDERS.get(request.param)):
        folder = tmp_path_factory.mktemp("deploy") / "mine"
        folder.mkdir()
        shutil.copytree(MANIFESTS, folder.with_name("kubernetes"))
        example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
        (folder / "kustomization.yaml").write_text(example[1])
    return list(yaml.safe_load_all(subprocess.check_output(["kustomize", "build", folder])))


@pytest.fixture
def pods(objects, tmp_path):
    """By the command that they run."""
    pods = [Pod(each, objects, tmp_path) for each in objects if each["kind"] == "Deployment"]
    assert len(pods) == 3
    return {pod.container["args"][0]: pod for pod in pods}


class Pod:
    def __init__(self, deployment, objects, scratch):
        template = deployment["spec"]["template"]
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        [self.container] = self.spec["containers"]
        self._objects, self._stand_in = objects, scratch / "secret"
        self._stand_in.touch()

        [source] = (each["configMapRef"]["name"] for each in self.container["envFrom"])
        [shared] = (each["data"] for each in objects if each["metadata"]["name"] == source)
        self.own = {each["name"]: each.get("value", "1") for each in self.container.get("env", ())}
        self.environment = shared | self.own
        self.flags = self.parse(self.container["args"])

    def parse(self, words):
        """As the command would in this container."""
        name, *arguments = map(self._localize, words)
        environment = {key: self._localize(value) for key, value in self.environment.items()}
        with mock.patch.dict(os.environ, environment, clear=True):
            return main.commands[name].make_context(name, arguments).params

    def selected_by(self, kind, selector):
        of_kind = (each for each in self._objects if each["kind"] == kind)
        [found] = (
            each for each in of_kind if selector(each["spec"]).items() <= self.labels.items()
        )
        return found

    @property
    def service(self):
        return self.selected_by("Service", lambda spec: spec["selector"])

    @property
    def ports(self):
        return {each["name"]: each["containerPort"] for each in self.container["ports"]}

    def _localize(self, word):
        """Expands variables, and lets the files of mounted Secrets exist."""
        secrets = {each["name"] for each in self.spec["volumes"] if "secret" in each}
        for mount in self.container["volumeMounts"]:
            if mount["name"] in secrets:
                file = rf"(?<![^=]){mount['mountPath']}/(tls\.crt|tls\.key|ca\.crt)$"
                word = re.sub(file, str(self._stand_in), word)
        return re.sub(r"\$\((\w+)\)", lambda name: self.environment[name[1]], word)


def twins(*commands):
    return {flag.envvar for name in commands for flag in main.commands[name].params}


def test_every_object_fits_its_strict_schema(objects):
    for each in objects:
        kubernetes_validate.validate(each, "1.34", strict=True)


def test_no_variable_is_ignored_and_none_is_injected(pods):
    for name, pod in pods.items():
        assert {key for key in pod.own if key.startswith("DRAFTWIRE_")} <= twins(name)
        assert {key for key in pod.environment if key.startswith("DRAFTWIRE_")} <= twins(*pods)
        assert pod.spec["enableServiceLinks"] is False


def test_services_lead_to_the_ports_that_are_listened_on(pods):
    for name, pod in pods.items():
        flags = {"grpc": "grpc_port", "http": "port"} if name == "gateway" else {"grpc": "port"}
        assert pod.flags["host"] == "0.0.0.0"
        assert pod.ports == {port: pod.flags[flag] for port, flag in flags.items()}
        assert pod.ports == {each["name"]: each["port"] for each in pod.service["spec"]["ports"]}


def test_the_gateway_names_the_workers_headless_services(pods):
    for name in ("target", "draft"):
        [address], service = pods["gateway"].flags[f"{name}_addresses"], pods[name].service
        assert split_address(address) == (service["metadata"]["name"], pods[name].ports["grpc"])
        assert service["spec"]["clusterIP"] == "None"


def test_every_probe_can_pass_and_liveness_does_not_ask_for_health(pods):
    for pod in pods.values():
        assert "tcpSocket" in pod.container["livenessProbe"]
        for probe in map(pod.container.get, PROBES):
            [kind] = probe.keys() & {"exec", "grpc", "httpGet", "tcpSocket"}
            action = probe[kind]
            if kind == "exec":
                assert action["command"][:2] == ["draftwire", "health"]
                flags = pod.parse(action["command"][1:])
                assert flags["address"] == f"127.0.0.1:{pod.ports['grpc']}"
                assert flags["ssl_server_name"] == pod.service["metadata"]["name"]
                assert all(flags[f"ssl_{each}"] for each in ("certfile", "keyfile", "ca_certs"))
            elif kind == "grpc":
                assert (action["port"], pod.flags["mtls_certfile"]) == (pod.ports["grpc"], None)
            elif kind == "httpGet":
                assert (action["path"], action["port"]) == ("/health", "http")
                assert (action.get("scheme") == "HTTPS") == bool(pod.flags["ssl_certfile"])
            else:
                assert action["port"] in pod.ports


def test_pods_stop_one_at_a_time_and_have_time_to_drain(pods):
    for pod in pods.values():
        budget = pod.selected_by(
            "PodDisruptionBudget", lambda spec: spec["selector"]["matchLabels"]
        )
        assert budget["spec"]["maxUnavailable"] == 1
        hooks = pod.container.get("lifecycle", {})
        delay = sum(each["sleep"]["seconds"] for each in hooks.values())
        assert pod.spec["terminationGracePeriodSeconds"] > delay + pod.flags["drain_timeout"]


def test_each_rank_has_a_gpu_unless_it_runs_on_the_cpu(pods):
    for pod in pods.values():
        ranks = pod.flags.get("tensor_parallel_size", 1) if pod.flags.get("device") == "cuda" else 0
        assert pod.container["resources"]["limits"].get("nvidia.com/gpu", 0) == ranks
        assert ("cuda" in pod.container["image"]) == bool(ranks)


def test_pods_run_as_the_images_user_without_privileges(pods):
    [user] = re.findall(r"^USER (\d+)$", (ROOT / "Dockerfile").read_text(), re.M)
    for pod in pods.values():
        context = pod.spec["securityContext"] | pod.container["securityContext"]
        assert (context["runAsUser"], context["runAsNonRoot"]) == (int(user), True)
        assert context["allowPrivilegeEscalation"] is False
        assert context["capabilities"] == {"drop": ["ALL"]}
