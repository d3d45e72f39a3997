"""Tokens and certificates that are unusable, or that change while the server runs."""

import shutil
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from advantaged.client import GAE, Client
from tests.support.certificates import issue
from tests.support.problems import plain_rollout
from tests.support.servers import Server, run_cli, wait_until
from tests.support.streams import Stream, open_stream

ROLLOUT = plain_rollout(16, 4)


def replace(path, text):
    """At one stroke, as Kubernetes does."""
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def tls_flags(directory):
    return "--tls-cert", directory / "server.pem", "--tls-key", directory / "server_key.pem"


def accepts(server, token):
    return Stream(server.channel(), token=token).close().code() == grpc.StatusCode.OK


def presents(server, path):
    """Whether a new connection is shown this certificate."""
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", server.port), 10)) as secured:
        return secured.getpeercert(True) == ssl.PEM_cert_to_DER_cert(path.read_text())


def test_a_comment_is_not_a_token(tmp_path):
    (tmp_path / "tokens").write_text("#\n#retired\n# two words\n\n  current\n")
    with Server("--token-file", tmp_path / "tokens") as server:
        tokens = "#", "#retired", "retired", "current"
        assert [token for token in tokens if accepts(server, token)] == ["current"]


@pytest.mark.parametrize("rest", ["kept", ""], ids=["another is left", "none is left"])
def test_a_withdrawn_token_stops_working_on_open_streams(rest, tmp_path):
    replace(path := tmp_path / "tokens", "old\nkept")
    with Server("--token-file", path) as server, server.channel() as channel:
        old, kept = open_stream(channel, "old"), open_stream(channel, "kept")
        replace(path, f"#old\n{rest}")
        wait_until(old.call.done, 10)
        assert "withdrawn" in old.call.details()
        assert not accepts(server, "old")
        assert not accepts(server, None)
        assert kept.is_served() if rest else "withdrawn" in kept.end().details()


def test_an_unusable_file_leaves_the_old_one_in_force(tmp_path):
    authority = issue(tmp_path, "ca")
    issue(tmp_path, "server", authority)
    first = shutil.copy(tmp_path / "server.pem", tmp_path / "first.pem")
    replace(tokens := tmp_path / "tokens", "s3cret")
    with Server(*tls_flags(tmp_path), "--token-file", tokens) as server:
        issue(tmp_path, "server", authority, days=(-2, -1))
        replace(tokens, "s3cret with spaces")
        wait_until(lambda: "keeping the old certificates: --tls-cert expired" in server.log(), 10)
        wait_until(lambda: "keeping the old tokens" in server.log(), 10)
        assert presents(server, first)
        with Client(server.address, tls_ca=tmp_path / "ca.pem", token="s3cret") as client:
            assert client.compute(ROLLOUT, GAE()).moments.count == 64
        assert "s3cret" not in server.log()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_token_and_a_certificate_rotate_under_load_with_no_failed_call(workers, tmp_path):
    authority = issue(tmp_path, "ca")
    issue(tmp_path, "server", authority)
    replace(tokens := tmp_path / "tokens", "first")
    flags = f"--workers={workers}", "--max-connection-age-seconds=0.5", "--token-file", tokens
    stop, counts = threading.Event(), [0] * 3

    def act(number):
        with Client(server.address, tls_ca=tmp_path / "ca.pem", token_file=tokens) as client:
            while not stop.is_set():
                assert client.compute(ROLLOUT, GAE()).moments.count == 64
                counts[number] += 1

    def await_more_calls():
        goal = max(counts) + 50
        wait_until(lambda: min(counts) > goal or any(actor.done() for actor in actors))

    with Server(*tls_flags(tmp_path), *flags) as server, ThreadPoolExecutor() as pool:
        actors = [pool.submit(act, number) for number in range(len(counts))]
        try:
            for turn, token in enumerate(["second", "third"], 1):
                await_more_calls()
                issue(tmp_path, "server", authority)
                replace(tokens, token)
                wait_until(lambda: presents(server, tmp_path / "server.pem"), 10)
                wait_until(lambda n=turn: server.log().count("new tokens") >= n * workers, 10)
            await_more_calls()
        finally:
            stop.set()
        for actor in actors:
            actor.result()
        print(f"\n{sum(counts)} calls, none failed")


def test_a_new_client_authority_is_taken_up(tmp_path):
    issue(tmp_path, "server", issue(tmp_path, "ca"))
    issue(tmp_path, "old", issue(tmp_path, "clients"))

    def admits(name):
        files = "ca.pem", f"{name}_key.pem", f"{name}.pem"
        credentials = grpc.ssl_channel_credentials(*((tmp_path / f).read_bytes() for f in files))
        with grpc.secure_channel(server.address, credentials, [("grpc.enable_http_proxy", 0)]) as c:
            return Stream(c).close().code() == grpc.StatusCode.OK

    with Server(*tls_flags(tmp_path), "--tls-client-ca", tmp_path / "clients.pem") as server:
        assert admits("old")
        issue(tmp_path, "new", issue(tmp_path, "clients"))
        wait_until(lambda: "took up the new certificates" in server.log(), 10)
        assert admits("new")
        assert not admits("old")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key": ed25519.Ed25519PrivateKey.generate()}, "type Ed25519"),
        ({"key": ec.generate_private_key(ec.SECP521R1())}, "type P-521"),
        ({"key": ec.generate_private_key(ec.SECP256K1())}, "type secp256k1"),
        ({"days": (-2, -1)}, "expired on"),
        ({"days": (1, 2)}, "not valid before"),
        ({"usages": [ExtendedKeyUsageOID.CLIENT_AUTH]}, "not for servers"),
    ],
)
def test_a_certificate_that_nobody_could_connect_with_stops_the_start(settings, message, tmp_path):
    issue(tmp_path, "server", issue(tmp_path, "ca"), **settings)
    run = run_cli("serve", "--port=0", "--metrics-port=0", *tls_flags(tmp_path))
    assert run.returncode
    assert message in run.stderr


@pytest.mark.parametrize(
    "key", [rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1())]
)
def test_the_other_keys_work(key, tmp_path):
    issue(tmp_path, "server", issue(tmp_path, "ca"), key)
    with Server(*tls_flags(tmp_path)) as server:
        client = Client(server.address, tls_ca=tmp_path / "ca.pem")
        assert client.compute(ROLLOUT, GAE()).moments.count == 64
