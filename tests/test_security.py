"""TLS, mutual TLS and tokens."""

import asyncio

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from advantaged.client import GAE, AsyncClient, AuthenticationError, Client
from tests.support.certificates import make_certificates
from tests.support.problems import plain_rollout
from tests.support.servers import Server, http_get, run_cli

ROLLOUT = plain_rollout(4, 2)
TOKEN, NEXT_TOKEN, WRONG_TOKEN = "s3cret-first", "s3cret-second", "s3cret-wrong"
METHODS = [
    *(
        f"/advantaged.v1.AdvantageService/{m}"
        for m in ("Compute", "ComputeStream", "ContinueRollout", "GetInfo")
    ),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    pems = make_certificates(directory := tmp_path_factory.mktemp("pems"))
    pems.tokens = directory / "tokens"
    pems.tokens.write_text(f"{TOKEN}\r\n{NEXT_TOKEN}\n")
    return pems


@pytest.fixture(scope="module")
def guarded(pems):
    flags = "--tls-cert", pems.server, "--tls-key", pems.server_key, "--tls-client-ca", pems.ca
    with Server(*flags, "--token-file", pems.tokens) as server:
        yield server


def good_settings(pems):
    return {"tls_ca": pems.ca, "tls_cert": pems.client, "tls_key": pems.client_key, "token": TOKEN}


def faults(pems):
    return {
        "no token": ({"token": None}, "token is required"),
        "wrong token": ({"token": WRONG_TOKEN}, "token is wrong"),
        "no certificate": ({"tls_cert": None, "tls_key": None}, "client certificate"),
        "another CA": (
            {"tls_cert": pems.stranger, "tls_key": pems.stranger_key},
            "client certificate",
        ),
        "unknown server": ({"tls_ca": pems.other_ca}, "CERTIFICATE_VERIFY_FAILED"),
    }


FAULTS = ["no token", "wrong token", "no certificate", "another CA", "unknown server"]


def test_the_right_credentials_work_everywhere(guarded, pems):
    settings = good_settings(pems)
    twice = [f"localhost:{guarded.port}", guarded.address]
    assert Client(twice, **settings).compute(ROLLOUT, GAE()).moments.count == 8
    rotated = AsyncClient(guarded.address, **settings | {"token": NEXT_TOKEN})
    assert asyncio.run(rotated.compute(ROLLOUT, GAE())).moments.count == 8
    flags = "--tls-ca", pems.ca, "--tls-cert", pems.client, "--tls-key", pems.client_key
    assert run_cli("health", guarded.address, *flags).returncode == 0
    bench = "bench", guarded.address, *flags, "--duration=0.1", "--actors=1"
    assert "steps/s" in run_cli(*bench, "--token-file", pems.tokens).stdout
    assert http_get(guarded.metrics_url.replace("metrics", "healthz")) == "SERVING\n"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_client_is_refused_clearly_and_does_not_keep_trying(guarded, pems, fault):
    changes, message = faults(pems)[fault]
    before = guarded.metric("advantaged_errors_total", reason="unauthenticated")
    with Client(guarded.address, timeout=None, **good_settings(pems) | changes) as client:
        with pytest.raises(AuthenticationError, match=message) as caught:
            client.compute(ROLLOUT, GAE())
        with pytest.raises(AuthenticationError), client.stream(GAE(), batch_shape=(2,)) as stream:
            stream.push(plain_rollout(500_000, 2))
    refused = guarded.metric("advantaged_errors_total", reason="unauthenticated") - before
    assert refused == (2 if "token" in fault else 0)
    shown = f"{caught.value!r} {client!r} {vars(client)} {guarded.log()}"
    assert "s3cret" not in shown + http_get(guarded.metrics_url)


@pytest.mark.parametrize("fault", FAULTS[:4])
def test_every_rpc_but_health_is_refused(guarded, pems, fault):
    settings = good_settings(pems) | faults(pems)[fault][0]
    files = [settings[name] for name in ("tls_ca", "tls_key", "tls_cert")]
    credentials = grpc.ssl_channel_credentials(*(path and path.read_bytes() for path in files))
    metadata = [("authorization", f"Bearer {settings['token']}")] if settings["token"] else []
    with grpc.secure_channel(
        guarded.address, credentials, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        for method in METHODS:
            with pytest.raises(grpc.RpcError) as caught:
                list(channel.stream_stream(method)(iter([b""]), metadata=metadata))
            assert caught.value.code().name == (
                "UNAUTHENTICATED" if "token" in fault else "UNAVAILABLE"
            )
        if "token" in fault:
            status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert status.status == status.SERVING


def test_a_token_from_the_environment_works_on_loopback(monkeypatch):
    monkeypatch.setenv("ADVANTAGED_TOKEN", TOKEN)
    with Server() as server:
        assert Client(server.address).compute(ROLLOUT, GAE()).moments.count == 8
        with pytest.raises(AuthenticationError):
            Client(server.address, token=WRONG_TOKEN).compute(ROLLOUT, GAE())


@pytest.mark.parametrize(
    "target",
    [
        "example.invalid:1",
        "localhost.example.invalid:1",
        "dns://example.invalid/localhost:1",
        "ipv4:127.0.0.1:1,192.0.2.1:1",
        ["localhost:1", "example.invalid:1"],
    ],
)
def test_a_token_never_leaves_the_machine_in_the_clear(target):
    with pytest.raises(AuthenticationError, match="in the clear"):
        Client(target, token=TOKEN)  # Refused here, before anything connects.


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--tls-cert={server}"], {}, "needs both"),
        (["--tls-client-ca={ca}"], {}, "needs both"),
        (["--tls-cert={server}", "--tls-key={client_key}"], {}, "not a PEM certificate and its"),
        (
            ["--tls-cert={server}", "--tls-key={server_key}", "--tls-client-ca={tokens}"],
            {},
            "no PEM",
        ),
        ([f"--token-file={TOKEN}"], {}, "cannot read"),
        (["--token-file=/dev/null"], {}, "one token a line"),
        ([], {"ADVANTAGED_TOKEN": ""}, "one token a line"),
        ([], {"ADVANTAGED_TOKEN": "#s3cret"}, "is a comment"),
        ([], {"ADVANTAGED_TOKEN_FILE": ""}, "set but empty"),
        ([], {"ADVANTAGED_TLS_CERT": "", "ADVANTAGED_TLS_KEY": ""}, "set but empty"),
    ],
)
def test_a_half_given_setting_stops_the_start(pems, flags, env, message):
    flags = [flag.format(**vars(pems)) for flag in flags]
    run = run_cli("serve", "--port=0", "--metrics-port=0", *flags, env=env)
    assert run.returncode
    assert message in run.stderr
    assert "s3cret" not in run.stderr
