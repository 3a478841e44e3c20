"""`ck-moe compare` on mock servers that are already running."""

import contextlib
import json
import math
import socket
import statistics

import pytest
from typer.testing import CliRunner

from tests.compare.mock_vllm import NOISE, OPENING, Mock, true_logprob
from vllm_ck_moe.cli import app
from vllm_ck_moe.compare.command import BUILT_IN_TEXT
from vllm_ck_moe.compare.scoring import DECODE_BATCHES, PHASES, Place, Score
from vllm_ck_moe.compare.verdict import LEAST_FLOOR, Gap

KEY = "sk-very-secret"
TEXT = "Zwölf Boxkämpfer jagen Viktor quer über den großen Sylter Deich.\n" * 2


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def run(*arguments):
    return CliRunner().invoke(app, ["compare", "--tokens", "200", *map(str, arguments)], catch_exceptions=False)


def compare(*arguments, stock=None, plugin=None, floor=None, suffix=""):
    mocks = {"stock": stock or Mock(), "plugin": plugin or Mock("plugin"), **({"floor": floor} if floor else {})}
    with contextlib.ExitStack() as stack:
        urls = [f"--{side}-url={stack.enter_context(mock.running())}{suffix}" for side, mock in mocks.items()]
        return run(*urls, *arguments)


def assert_no_verdict(result, *words):
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in words), line
    assert KEY not in line


def test_a_right_plugin_passes_with_a_table():
    result = compare()
    assert (result.exit_code, result.stderr) == (0, "")
    for words in ("200 tokens", "ck-moe, prefill", "ck-moe, decode", "Stock, other batching", "p99", "Passed"):
        assert words in result.stdout


def test_the_figures_are_those_of_the_text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    plugin = Mock("plugin", noise=0, error={"prefill": -0.001, "decode": -0.25})
    result = compare("--json", "--text", tmp_path / "text", stock=Mock(noise=0), plugin=plugin)
    tokens = [OPENING, *TEXT.encode()]
    perplexity = math.exp(-statistics.fmean(true_logprob(tokens[:at], tokens[at]) for at in range(2, len(tokens))))
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["tokens"]) == (1, False, len(tokens) - 2)
    for name, error in plugin.error.items():
        phase, gaps = report["phases"][name], dict.fromkeys(("mean", "p99", "worst"), -error)
        perplexities = {"stock_perplexity": perplexity, "perplexity": perplexity * math.exp(-error)}
        assert phase["plugin"] == pytest.approx(gaps | perplexities | {"top1_agreement": 1})
        assert (phase["floor"], phase["passed"]) == (LEAST_FLOOR, name == "prefill")


def test_a_gap_has_its_mean_p99_worst_and_agreement():
    stock = {Place(0, at): Score(-1, 0) for at in range(1, 201)}
    gap = Gap.between(stock, {place: Score(-1 - place.position, place.position % 4) for place in stock})
    assert (gap.mean, gap.p99, gap.worst, gap.top1_agreement) == (100.5, 198, 200, 0.25)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(("floors", "status"), [(1.99, 0), (2.01, 1)])
def test_the_limit_is_twice_the_floor_in_each_phase(phase, floors, status):
    stock = Mock(noise=0, error={"decode": -0.1})
    plugin = Mock(noise=0, error={"prefill": -1e-6, "decode": -0.1})
    plugin.error[phase] -= 0.1 * floors
    result = compare(stock=stock, plugin=plugin)
    assert result.exit_code == status
    assert (f"failed: in {phase}, the mean gap" in result.stderr) == bool(status)


def test_a_second_stock_server_gives_the_floor_where_stock_repeats_itself():
    stock = Mock(repeatable=True)
    alone = compare(stock=stock)
    assert alone.exit_code == 1
    assert "--floor-url" in alone.stderr
    right = compare(stock=stock, floor=Mock("second"))
    assert right.exit_code == 0
    assert "Second stock, decode" in right.stdout
    assert compare(stock=stock, plugin=Mock("plugin", noise=5 * NOISE), floor=Mock("second")).exit_code == 1


def test_decode_batches_are_small_and_each_run_has_a_prefix_cache_of_its_own():
    stock = Mock()
    assert compare("--tokens", 600, stock=stock).exit_code == 0
    assert {len(body["prompt"]) for body in stock.requests if body["max_tokens"] == 2} >= set(DECODE_BATCHES)
    assert max(len(body["prompt"]) for body in stock.requests) == max(DECODE_BATCHES)
    assert {body["model"] for body in stock.requests} == {"listed"}
    assert compare("named", stock=stock).exit_code == 0
    assert stock.requests[-1]["model"] == "named"
    assert len({body["cache_salt"] for body in stock.requests}) == 2


def test_passages_fit_a_short_context_and_open_as_prompts_do():
    stock = Mock(longest=50)
    result = compare("--json", stock=stock, plugin=Mock("plugin", longest=50))
    passages = [prompt for body in stock.requests if body["max_tokens"] == 1 for prompt in body["prompt"]]
    assert json.loads(result.stdout)["tokens"] == 200
    assert [(len(passage), passage[0]) for passage in passages] == [(49, OPENING)] * 4 + [(14, OPENING)]
    assert BUILT_IN_TEXT.read_bytes().startswith(b"".join(bytes(passage[1:]) for passage in passages))


@pytest.mark.parametrize(
    ("mocks", "words"),
    [
        ({"plugin": Mock()}, "they run the same kernels"),
        ({"floor": Mock("plugin")}, "second stock server agrees with the plugin's"),
        ({"floor": Mock("second", error={"prefill": -2})}, "do not run the same model"),
        ({"stock": Mock(error={"decode": -9999})}, "--logprobs-mode"),
        ({"plugin": Mock("plugin", longest=100)}, "same tokenizer and --max-model-len"),
        ({"plugin": Mock("plugin", error={"decode": math.nan})}, "not a finite number"),
        ({"plugin": Mock(canned=(500, f"engine\ndied with {KEY}"))}, "status 500: engine died with ***"),
        ({"plugin": Mock(canned=(200, "<html>"))}, "is not JSON"),
        ({"plugin": Mock(canned=(200, {"choices": [{"index": 0, "prompt_logprobs": None}]}))}, "as vLLM 0.36 does"),
        ({"plugin": Mock(canned=(200, {"choices": []}))}, "as vLLM 0.36 does"),
        ({"stock": Mock(key="another")}, "refused the API key"),
    ],
)
def test_servers_that_allow_no_verdict(mocks, words):
    assert_no_verdict(compare("--api-key", KEY, **mocks), words)


def test_an_impossible_token_fails_without_an_overflow():
    result = compare("--json", plugin=Mock("plugin", error={"decode": -9999}))
    assert result.exit_code == 1
    assert math.isfinite(json.loads(result.stdout)["phases"]["decode"]["plugin"]["perplexity"])


def test_a_slow_server_times_out():
    assert_no_verdict(compare("--timeout", 1, stock=Mock(delay=1.2)), "the stock server", "in time (--timeout)")


def test_a_server_that_is_down_is_named():
    with Mock().running() as stock, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert_no_verdict(run("--stock-url", stock, "--plugin-url", url), f"the plugin's server at {url}")


def test_the_key_comes_from_the_environment_and_is_not_shown(monkeypatch):
    assert_no_verdict(compare(stock=Mock(key=KEY)), "needs an API key", "VLLM_API_KEY")
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")
    result = compare("--json", stock=Mock(key=KEY))
    assert result.exit_code == 0
    assert KEY not in result.output + run("--help").output
    assert_no_verdict(compare("--api-key", f"{KEY}\r\nX: y"), "not printable ASCII")


def test_loopback_goes_round_a_proxy_and_a_url_may_end_in_v1(monkeypatch):
    with Mock(key="never given").running() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert compare(suffix="/v1/").exit_code == 0


def test_a_text_from_windows_scores_as_the_plain_one(tmp_path):
    (tmp_path / "plain").write_text(TEXT)
    (tmp_path / "windows").write_text(TEXT, "utf-8-sig", newline="\r\n")
    plain, windows = (compare("--json", "--text", tmp_path / name).stdout for name in ("plain", "windows"))
    assert json.loads(plain)["passed"]
    assert windows == plain


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b" \n", "holds no text"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (b"short", "has 4 tokens"),
    ],
)
def test_a_bad_text(tmp_path, content, words):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert_no_verdict(compare("--text", tmp_path / "text"), words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "name a model"),
        ("-- --tensor-parallel-size 2", "name a model"),
        ("./no-such-model", "./no-such-model does not exist"),
        ("no-such-model", "no-such-model does not exist"),
        ("--text no-such-text", "cannot read --text no-such-text: No such file"),
        ("URL URL", "--stock-url and --plugin-url"),
        ("--stock-url URL", "need both"),
        ("model --floor-url URL", "need both"),
        ("--stock-url URL --plugin-url URL --together", "no server is started"),
        ("--stock-url URL --plugin-url ADDRESS", "the plugin's server must look like http://HOST:PORT"),
        (f"--stock-url http://me:{KEY}@ADDRESS --plugin-url URL", "cannot hold a password"),
        (f"--stock-url URL?key={KEY} --plugin-url URL", "cannot hold a password or a query"),
        ("--stock-url URL/docs --plugin-url URL", "status 404"),
    ],
)
def test_mistakes_in_the_arguments(arguments, words):
    with Mock().running() as url:
        arguments = arguments.replace("URL", url).replace("ADDRESS", url.removeprefix("http://"))
        assert_no_verdict(run(*arguments.split()), words)
