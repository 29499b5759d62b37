"""docker-compose.yml's commands and health checks, run as local processes."""

import re
import shlex
from pathlib import PurePosixPath

import httpx
import yaml

from draftwire import Client
from draftwire_cli.main import main
from tests.support.processes import ROOT, draftwire, free_port
from tests.support.services import eventually

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
OURS = ("target", "draft", "gateway")


def test_each_service_starts_turns_healthy_and_serves(start, plain, tiny, tiny_draft, tmp_path):
    ports = {port: str(free_port()) for port in ("8000", "50051", "50052", "50053")}
    models = {"MODEL": tiny, "DRAFT": tiny_draft}

    def local(word):
        """Stands in for compose's variables, DNS and volumes, and each container's own network."""
        if word.startswith("/reports/"):
            return str(tmp_path / PurePosixPath(word).name)
        if word.startswith("${"):
            return models[word[2:].partition(":")[0]]
        host, _, port = word.rpartition(":")
        if port not in ports:
            return word.replace("0.0.0.0", "127.0.0.1")
        if host in OURS:
            assert port in SERVICES[host]["command"]
        return f"127.0.0.1:{ports[port]}" if host else ports[port]

    def is_healthy(name):
        kind, program, *arguments = SERVICES[name]["healthcheck"]["test"]
        assert (kind, program) == ("CMD", "draftwire")
        return draftwire(*map(local, arguments)).returncode == 0

    processes, key = {}, {"DRAFTWIRE_API_KEY": "secret"}
    assert all(
        key.keys() <= SERVICES[name]["environment"].keys() for name in ("gateway", "loadtest")
    )
    for name in OURS:
        assert not is_healthy(name)
        processes[name] = start(*map(local, SERVICES[name]["command"]), env=key)
    for name in OURS:
        assert processes[name].address
        assert is_healthy(name)

    published = (each.rpartition(":")[2] for each in SERVICES["gateway"]["ports"])
    over_grpc, over_http = (local(f"127.0.0.1:{port}") for port in published)
    assert httpx.get(f"http://{over_http}/health", trust_env=False).status_code == 200
    assert httpx.get(f"http://{over_http}/v1/models", trust_env=False).status_code == 401
    with Client(over_grpc, api_key="secret") as client:
        eventually(lambda: client.info().drafter)
        answer = client.generate("fox", max_tokens=30).wait()
    assert answer.token_ids == plain.generate("fox", max_tokens=30).wait().token_ids

    settings = SERVICES["loadtest"]["environment"]
    defaults = {name: value.partition(":-")[2][:-1] for name, value in settings.items() if value}
    shorter = {"DRAFTWIRE_NUM_PROMPTS": "4", "DRAFTWIRE_MAX_TOKENS": "8"}
    assert shorter.keys() <= settings.keys() <= {x.envvar for x in main.commands["bench"].params}
    # The built-in prompts do not all fit the tiny model's context.
    (tmp_path / "prompts.txt").write_text("fox")
    shorter["DRAFTWIRE_PROMPTS"] = str(tmp_path / "prompts.txt")
    result = draftwire(*map(local, SERVICES["loadtest"]["command"]), env=defaults | shorter | key)
    assert result.returncode == 0, result.stderr
    assert "4 at once, off" in (tmp_path / "loadtest.html").read_text()


def test_the_load_test_runs_only_when_asked_and_may_write_its_report():
    loadtest = SERVICES["loadtest"]
    assert (loadtest["profiles"], loadtest.get("restart")) == (["loadtest"], None)
    folder = str(PurePosixPath(loadtest["command"][-1]).parent)
    assert loadtest["volumes"] == [f"reports:{folder}"]
    # A new volume takes its owner from the image's folder.
    made = (ROOT / "Dockerfile").read_text().partition("install -d -o draftwire")[2]
    assert folder in made.splitlines()[0].split()


def test_only_the_gateway_and_jaeger_are_published_and_on_loopback():
    assert {name for name, each in SERVICES.items() if "ports" in each} == {"gateway", "jaeger"}
    published = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert {port.partition(":")[0] for port in published} == {"127.0.0.1"}


def test_nothing_runs_as_root_and_ours_have_time_to_drain():
    assert {each["user"] for each in SERVICES.values()} == {"10001"}
    assert "\nUSER 10001\n" in (ROOT / "Dockerfile").read_text()
    for name in OURS:
        command, *arguments = SERVICES[name]["command"]
        flags = main.commands[command].make_context(command, arguments).params
        assert int(SERVICES[name]["stop_grace_period"].removesuffix("s")) > flags["drain_timeout"]


def test_the_image_copies_files_that_exist_and_everything_that_is_packaged():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    copies = [shlex.split(line)[1:-1] for line in lines if line.startswith("COPY")]
    sources = {source for each in copies if not each[0].startswith("--from") for source in each}
    assert all((ROOT / source).exists() for source in sources)
    packages = [path for path in ROOT.glob("*/draftwire_*") if path.is_dir()]
    packaged = {"draftwire"} | {path.parent.name for path in packages}
    assert packaged <= sources


def test_the_gpu_file_gives_each_worker_a_device_of_its_own():
    overrides = yaml.safe_load((ROOT / "docker-compose.gpu.yml").read_text())["services"]
    assert overrides.keys() == {"target", "draft"}
    devices = [
        each["deploy"]["resources"]["reservations"]["devices"][0] for each in overrides.values()
    ]
    assert devices[0]["device_ids"] != devices[1]["device_ids"]
    for name, service in overrides.items():
        twins = {option.envvar for option in main.commands[name].params}
        assert service["environment"].keys() <= twins


def test_the_gpu_images_have_names_of_their_own_and_every_gpu_command_builds():
    text = (ROOT / "docker-compose.gpu.yml").read_text()
    # Compose names an image after its project and service, unless the file says otherwise.
    cpu = {each.get("image", f"draftwire-{name}") for name, each in SERVICES.items()}
    gpu = {each["image"] for each in yaml.safe_load(text)["services"].values()}
    assert len(gpu - cpu) == 2
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    commands = re.findall(r"gpu\.yml up.*", text + manual)
    assert commands
    assert all("--build" in each for each in commands)


def test_the_image_finds_the_driver_that_gke_mounts():
    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64", last_stage, re.M)
