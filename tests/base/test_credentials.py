"""No token or key of an option, a variable, a header or a dump of arguments is shown."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from vllm_kiln.base.redaction import redact
from vllm_kiln.diagnose.explain import explain_stream
from vllm_kiln.diagnose.signatures import load_catalogue

FORMS = [
    "vllm serve m --hf-token @ --port 80",
    "--hf_token=@ --api-key '@'",
    "vllm serve m --api-key @ @ \\\n  --port 80",
    "--api-key \\\n    @ 2>&1 | tee log",
    "Command '['vllm', '--api-key', '@', '@', '--port', '80']' returned 1",
    'docker run -e HF_TOKEN=@ -e "VLLM_API_KEY=@" --env HUGGING_FACE_HUB_TOKEN="@" image',
    "export AWS_SECRET_ACCESS_KEY=@; UV_INDEX_OURS_PASSWORD=@",
    "os.environ['HF_TOKEN'] = '@'",
    "non-default args: {'hf_token': '@', 'model': 'm'}",
    "Namespace(api_key='@', hf_token=\"@\", port=80)",
    '{"apiKey":"@","token": "@"}',
    "api-key: @\nhf_token : @\npassword: @",
    'curl -H "Authorization: Bearer @" -H "X-API-Key: @"',
    "curl -fsSLu me:@ -o wheel",
    "curl -O \\\n  --user 'me:@' host",
    "{'Proxy-Authorization': 'Basic @'}",
    "[(b'authorization', b'Bearer @'), (b'x-api-key', b'@')]",
    "login(token='@')",
    "ValueError: Invalid API key: @.",
]


@pytest.mark.parametrize("form", FORMS)
def test_the_value_goes_and_all_else_stays(form):
    for secret in ("hunter2", "hf_abc", "12345", "a-b_c+d/e==", "to.ken,x", "-Zx9q"):
        shown = form.replace("@", "***")
        assert (redact(form.replace("@", secret)), redact(shown)) == (shown, shown)
    if "\n" not in form:
        assert "hunter2" not in redact(json.dumps(form.replace("@", "hunter2")))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("{'api_key': ['one', 'two'], 'port': 80}", "{'api_key': [***], 'port': 80}"),
        ("password='two words, and a \\' in it' ok", "password='***' ok"),
        (
            "AccountKey=hunter2 OTEL_EXPORTER_OTLP_HEADERS=x-key=hunter2",
            "AccountKey=*** OTEL_EXPORTER_OTLP_HEADERS=***",
        ),
        ("hf_token='cut off", "hf_token='***"),
        (f"401 for hf_{'aB3' * 11}x.", "401 for ***."),
        (f"ghp_{'a1' * 18} nvapi-{'x_' * 30} sk-{'Z9' * 24}", "*** *** ***"),
    ],
)
def test_lists_quotes_and_known_shapes(text, shown):
    assert (redact(text), redact(shown)) == (shown, shown)


@pytest.mark.parametrize(
    "text",
    [
        "Namespace(hf_token=None, api_key=None, tokenizer='m', max_num_batched_tokens=8192, allow_credentials=False)",
        "{'hf_token': True, 'eos_token': '</s>', 'pad_token': '[PAD]', 'eos_token_id': 2, 'api_key': ''}",
        'HF_TOKEN=$HF_TOKEN --api-key "$KEY" --api-key "${KEY}" HF_TOKEN=$(cat file) HF_TOKEN= vllm',
        "vllm serve m --hf-token --port 80 --tokenizer-mode auto --max-num-batched-tokens 8192",
        "Pass --hf-token or set HF_TOKEN: it is needed. error: argument --api-key: expected one argument",
        "error: expected ';' before '}' token: here. Time to first token: 3 ms. activation=per_token",
        "['hf_token', 'model'] if token == other: hf_hub_download(hf_overrides)",
        "docker run -u 1000:1000 image; curl -u me:$PASSWORD host",
        "https://github.com/me/vllm@sk-fix-the-token-count-of-a-very-long-branch",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text


def test_no_remedy_and_no_sample_log_loses_a_word():
    texts = [f"{signature.message} {signature.remedy}" for signature in load_catalogue().signature]
    texts += [line for log in (ROOT / "tests/logs").glob("*.log") for line in log.read_text().splitlines()]
    assert [text for text in texts if redact(text).count("***") > text.count("***")] == []


@given(
    st.lists(st.sampled_from(["token", "Bearer ", "--api-key", "=", ": ", " ", "'", '"', "\\", "[", ",", "$(", "x"]))
)
def test_no_text_before_a_line_saves_its_secret(noise):
    assert "hunter2" not in redact("".join(noise) + ".\nHF_TOKEN=hunter2")


def test_the_edge_of_a_quote_never_shows_part_of_a_secret():
    catalogue = load_catalogue()
    for gap in range(330, 410, 10):
        log = f"vllm serve m --api-key {'q7' * 30} --x {'y' * gap} No space left on device --hf-token hunter2\n"
        [finding] = explain_stream(io.BytesIO(log.encode()), catalogue)
        assert finding.evidence[0].endswith("No space left on device --hf-token ***")
        assert "q7" not in finding.evidence[0]
