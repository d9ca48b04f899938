import openai
import pytest

from harness.engine import MODEL, sdk_client
from harness.process import Process, free_port, is_listening
from harness.requests import OPENING
from harness.turnstile import Turnstile

TOKENS = 5
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture
def behind_nginx(cleanup, start_gateway, tmp_path):
    """A client, then nginx with its defaults, the gateway, a turnstile and the engine."""

    def start(engine, directives=""):
        turnstile = cleanup.enter_context(Turnstile(engine))
        gateway, port = start_gateway(turnstile), free_port()
        config = tmp_path / "nginx.conf"
        config.write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr;
            events {{}}
            http {{
                access_log off;
                {" ".join(f"{name}_temp_path {name};" for name in TEMPORARY)}
                server {{
                    listen 127.0.0.1:{port};
                    location / {{ proxy_pass {gateway.url}; {directives} }}
                }}
            }}""")
        command = ["nginx", "-e", "stderr", "-p", tmp_path, "-c", config]
        nginx = cleanup.enter_context(Process(command, tmp_path / "nginx.log"))
        nginx.wait_until(lambda: is_listening(port))
        return sdk_client(f"http://127.0.0.1:{port}"), turnstile

    return start


def read_in_lockstep(client, turnstile, patience_s):
    """The gateway gets each token only after the client has read the one before."""
    turnstile.admit(1)
    stream = client.completions.create(
        model=MODEL,
        prompt=OPENING,
        temperature=0,
        max_tokens=TOKENS,
        stream=True,
        timeout=patience_s,
    )
    for _ in range(TOKENS):
        assert next(stream).choices[0].text
        turnstile.admit(1)
    turnstile.admit(10)
    return list(stream)


def test_stock_nginx_passes_each_token_before_the_next_is_sent(engine, behind_nginx):
    rest = read_in_lockstep(*behind_nginx(engine), patience_s=60)
    assert rest[-1].choices[0].finish_reason == "length"


def test_nginx_holds_tokens_back_if_it_ignores_the_gateways_header(pool, behind_nginx):
    """So the test above would notice batching."""
    client, turnstile = behind_nginx(pool["llamacpp"], "proxy_ignore_headers X-Accel-Buffering;")
    with pytest.raises(openai.APITimeoutError):
        read_in_lockstep(client, turnstile, patience_s=2)
