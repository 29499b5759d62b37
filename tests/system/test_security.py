"""API keys, TLS on the fronts, and mutual TLS between the services."""

import json
import shutil
import ssl

import grpc
import httpx
import openai
import pytest
import trustme
from click.testing import CliRunner

from draftwire import DraftwireError
from draftwire.errors import StartupError
from draftwire.tls import Tls
from draftwire.v1 import target_pb2, target_pb2_grpc
from draftwire_cli.main import main
from tests.support.processes import free_port
from tests.support.services import HOST, eventually

KEY = "sk-right"


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def certify(authority, tmp_path_factory):
    def certify(name, signer=authority):
        folder, issued = tmp_path_factory.mktemp("tls"), signer.issue_cert(name)
        paths = [folder / each for each in ("cert.pem", "key.pem", "ca.pem")]
        blobs = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
        for blob, path in zip(blobs, paths, strict=True):
            blob.write_to_path(path)
        return Tls(*paths)

    return certify


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def test_both_fronts_want_one_of_the_keys(services, target):
    gateway = services.gateway(target, api_keys=["sk-old", KEY])
    for key in (None, "sk-wrong", KEY[:-1], KEY.upper()):
        client = services.client(gateway.address, api_key=key)
        for call in (
            client.info,
            lambda c=client: c.generate("fox").wait(),
            lambda c=client: c.converse().generate("fox").wait(),
        ):
            with pytest.raises(DraftwireError, match="API key") as error:
                call()
            assert error.value.code == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(openai.AuthenticationError, match="is wrong") as refusal:
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-wrong").models.list()
    assert refusal.value.code == "invalid_api_key"
    with httpx.Client(base_url=gateway.url) as web:
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
            assert web.post(path, json={}).status_code == 401
        assert web.get("/v1/models/x", headers={"authorization": b"Bearer \xff"}).status_code == 401
        assert web.get("/health").status_code == web.get("/metrics").status_code == 200
    assert command("health", "--address", gateway.address).exit_code == 0
    assert services.client(gateway.address, api_key="sk-old\n").info().model
    assert openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY).models.list().data


def test_serve_speaks_tls_with_files_saved_on_windows(start, services, certify, tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("fox")
    tls = certify(HOST)
    trust = ssl.create_default_context(cafile=tls.ca_certs)
    credentials = grpc.ssl_channel_credentials(tls.ca_certs.read_bytes())
    for path in (tls.certfile, tls.keyfile, tls.ca_certs):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    server = start(
        *("serve", tiny, "--draft=none", "--port=0", "--grpc-port=0"),
        *("--ssl-certfile", tls.certfile, "--ssl-keyfile", tls.keyfile),
        env={"DRAFTWIRE_API_KEY": KEY},
    )
    client = services.client(server.address, api_key=KEY, credentials=credentials)
    text = client.generate("fox", max_tokens=5, temperature=0).wait().text
    web = openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=KEY,
        http_client=openai.DefaultHttpxClient(verify=trust),
    )
    reply = web.completions.create(model="", prompt="fox", max_tokens=5, temperature=0)
    assert (server.url[:6], reply.choices[0].text) == ("https:", text)
    with pytest.raises(DraftwireError):
        services.client(server.address, api_key=KEY).info()
    with pytest.raises(DraftwireError, match="API key"):
        services.client(server.address, credentials=credentials).info()
    assert not any(KEY in " ".join(each.cmdline()) for each in server.children().values())

    trusting = ("--ssl-ca-certs", tls.ca_certs)
    assert command("health", "--address", server.address, *trusting).exit_code == 0
    assert command("health", "--address", server.address, "--ssl").exit_code == 1
    for address in (server.address, server.url):
        bench = ("bench", "--address", address, "--prompts", prompts, "--max-tokens=2", "--json")
        assert json.loads(command(*bench, "--api-key", KEY, *trusting).stdout)["overall"]
        assert "API key" in command(*bench, *trusting).stderr


@pytest.mark.usefixtures("full_size_passes")
def test_workers_and_gateways_demand_each_others_certificates(services, certify, plain, tiny):
    worker, gateway = certify("localhost"), certify("gateway")
    target, draft = services.target(tiny, tls=worker), services.draft(tiny, tls=worker)
    impostor = services.target(tiny, tls=certify("localhost", trustme.CA()))
    misnamed = services.target(tiny, tls=certify("elsewhere.test"))
    names = [f"localhost:{each.port}" for each in (target, impostor, misnamed, draft)]
    client = services.gateway(names[:3], names[3], worker_tls=gateway)
    answer = client.generate("fox", max_tokens=20).wait()
    assert answer.token_ids == plain.generate("fox", max_tokens=20).wait().token_ids
    assert answer.finish.speculation.accepted_draft_tokens
    assert client.info().targets == 1

    for caller in (Tls(ca_certs=worker.ca_certs), certify("gateway", trustme.CA())):
        channel = grpc.secure_channel(names[0], caller.channel_credentials())
        with channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            target_pb2_grpc.TargetServiceStub(channel).Info(target_pb2.TargetServiceInfoRequest())
    probe = ("health", "--address", target.address, "--ssl-server-name=localhost")
    identity = ("--ssl-certfile", worker.certfile, "--ssl-keyfile", worker.keyfile)
    assert command(*probe, *identity, "--ssl-ca-certs", worker.ca_certs).exit_code == 0


def test_a_bad_certificate_is_logged_though_its_worker_was_absent_first(
    services, certify, tiny, caplog
):
    caplog.set_level("INFO", "draftwire_gateway")
    good, port = services.target(tiny, tls=certify(HOST)), free_port()
    services.gateway([good, f"{HOST}:{port}"], worker_tls=certify("gateway"))
    eventually(lambda: "Connection refused" in caplog.text)
    services.target(tiny, port=port, tls=certify("elsewhere.test"))
    eventually(lambda: "Verification" in caplog.text)
    assert caplog.text.count("Connection refused") <= 2  # At first contact, and by the fleet.


def test_certificates_are_read_only_at_start(services, certify, tiny):
    worker, gateway = certify(HOST), certify("gateway")
    shutil.rmtree(gateway.certfile.parent)
    assert services.gateway(services.target(tiny, tls=worker), worker_tls=gateway).info().targets


def test_bad_files_and_keys_are_named(certify):
    ours, other = certify("a"), certify("b")
    with pytest.raises(StartupError, match="KEY_VALUES_MISMATCH"):
        Tls(ours.certfile, other.keyfile)
    with pytest.raises(StartupError, match=r"key\.pem has no PEM certificate"):
        Tls(ca_certs=ours.keyfile)
    gateway = ("gateway", "--target-address", f"{HOST}:1")
    assert "go together" in command(*gateway, "--mtls-certfile", ours.certfile).stderr
    assert "go together" in command(*gateway, "--ssl-keyfile", ours.keyfile).stderr
    assert "one or more" in command(*gateway, "--api-key", "a b").stderr
    other.keyfile.write_text("")
    for files in ((ours.certfile, other.keyfile), (other.keyfile, ours.keyfile)):
        with pytest.raises(StartupError, match="not a PEM certificate"):
            Tls(*files)
    with pytest.raises(StartupError, match="has no PEM certificate"):
        Tls(ours.certfile, ours.keyfile, other.keyfile)
