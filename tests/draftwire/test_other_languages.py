"""Runs the Go and Node examples of docs/api.md against a gateway."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

# Debian's Go libraries are here, so the build needs no network.
GO_LIBRARIES = Path("/usr/share/gocode")


def example(heading, language):
    section = (ROOT / "docs/api.md").read_text().partition(f"### {heading}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.S)[1]


def run(*command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def require(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"needs {', '.join(missing)}")


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "src/example/protos")
    return tmp_path / "src/example"


@pytest.fixture
def expected(plain):
    text = plain.generate("Once upon a time", max_tokens=20).wait().text
    assert text
    return text


def test_go(project, tmp_path, plain, expected):
    require("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    if not (GO_LIBRARIES / "src/google.golang.org/grpc").exists():
        pytest.skip("needs Debian's golang-google-grpc-dev")
    run("sh", "-c", example("Go", "sh"), cwd=project)
    (project / "main.go").write_text(example("Go", "go").replace("127.0.0.1:50051", plain.address))
    offline = {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:{GO_LIBRARIES}"}
    assert run("go", "run", ".", cwd=project, **offline) == expected


def test_node(project, plain, expected):
    require("node")
    if subprocess.run(["node", "-e", "require.resolve('@grpc/grpc-js')"], cwd=project).returncode:
        pytest.skip("needs @grpc/grpc-js and @grpc/proto-loader in NODE_PATH")
    source = example("Node", "js").replace("127.0.0.1:50051", plain.address)
    assert run("node", "-e", source, cwd=project) == expected


def test_java_gets_a_class_for_each_message(project):
    require("protoc")
    run("protoc", "-Iprotos", "--java_out=.", "draftwire/v1/gateway.proto", cwd=project)
    written = {each.name for each in (project / "draftwire/v1").iterdir()}
    assert {"GatewayProto.java", "GenerateRequest.java"} <= written
