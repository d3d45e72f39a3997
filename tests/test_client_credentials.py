"""The client's token and TLS files, as they change, and what it says when TLS fails."""

from concurrent.futures import ThreadPoolExecutor, wait

import grpc
import pytest

from advantaged.client import GAE, AuthenticationError, Client
from tests.support.certificates import issue
from tests.support.problems import plain_rollout
from tests.support.servers import Server

ROLLOUT = plain_rollout(4, 2)


def works(client):
    return client.compute(ROLLOUT, GAE()).moments.count == 8


def test_comments_in_a_token_file_are_skipped(tmp_path):
    (path := tmp_path / "token").write_text("#retired\n# two words\n\ncurrent\n")
    with Server(env={"ADVANTAGED_TOKEN": "current"}) as server:
        assert works(Client(server.address, token_file=path))
    path.write_text("#retired\n")
    with pytest.raises(AuthenticationError, match="#"):
        Client(server.address, token_file=path)


def test_a_token_that_the_server_learns_late_fails_no_call(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ours.write_text("old")
    theirs.write_text("old")
    with Server("--token-file", theirs) as server, ThreadPoolExecutor() as pool:
        half_written, early = (Client(server.address, token_file=ours) for _ in range(2))
        ours.write_text("")
        assert works(half_written)
        ours.write_text("new")
        call = pool.submit(works, early)
        assert not wait([call], 0.5).done
        theirs.write_text("new")
        assert call.result()


def test_a_new_authority_and_certificate_are_taken_up(tmp_path):
    def issue_all():
        authority = issue(tmp_path, "ca")
        issue(tmp_path, "server", authority)
        issue(tmp_path, "client", authority)

    issue_all()
    ca, cert, key = (tmp_path / f"{name}.pem" for name in ("ca", "client", "client_key"))
    flags = "--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server_key.pem"
    with Server(*flags, "--tls-client-ca", ca) as server:
        client = Client(server.address, tls_ca=ca, tls_cert=cert, tls_key=key)
        assert works(client)
        server.stop()
        issue_all()
        server.start()
        assert works(client)


@pytest.mark.parametrize(("days", "hint"), [((-2, -1), "has expired"), ((1, 2), "not valid yet")])
def test_a_certificate_out_of_date_is_not_blamed_on_tls_ca(tmp_path, days, hint):
    # Our server does not start with such a certificate, but one can expire while it runs.
    issue(tmp_path, "server", issue(tmp_path, "ca"), days=days)
    pair = [(tmp_path / name).read_bytes() for name in ("server_key.pem", "server.pem")]
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        with pytest.raises(AuthenticationError, match=f"server's certificate .*{hint}") as caught:
            works(Client(f"127.0.0.1:{port}", tls_ca=tmp_path / "ca.pem"))
    finally:
        server.stop(0).wait()
    assert "tls_ca" not in str(caught.value)
