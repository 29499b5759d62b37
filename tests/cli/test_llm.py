import json
import subprocess
import sys

import grpc
import psutil
import pytest

from draftwire import LLM, DraftwireError
from draftwire_cli import llm as llm_module
from tests.support.services import eventually

pytestmark = pytest.mark.slow

# No `if __name__` guard, and no close().
SCRIPT = """
import json, os, signal, sys, threading
import draftwire, psutil

heavy = [name for name in ("click", "rich", "draftwire_cli") if name in sys.modules]
llm = draftwire.LLM(sys.argv[1], draft="none", max_num_seqs=2)
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    llm.generate(["fox"] * 5000, max_tokens=400, progress=False)
except KeyboardInterrupt:
    texts = [each.text for each in llm.generate(["fox", "dog"], max_tokens=9)]
llm.pause_generation(), llm.reset_prefix_cache(), llm.resume_generation()
children = [each.pid for each in psutil.Process().children()]
print(json.dumps([heavy + ["torch"] * ("torch" in sys.modules), texts, children]))
"""


def test_a_script_survives_ctrl_c_and_leaves_nothing_behind(tiny, plain, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, script, tiny], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stderr
    heavy, texts, children = json.loads(result.stdout)
    assert not heavy
    assert texts == [plain.generate(each, max_tokens=9).wait().text for each in ("fox", "dog")]
    assert len(children) == 2
    assert not any(map(psutil.pid_exists, children))
    [bar] = result.stderr.splitlines()  # And no line for each request.
    assert "2/2" in bar


@pytest.fixture
def clusters(monkeypatch, speculative):
    """Points LLM at services in this process, since new ones take seconds to start."""
    started = []

    class InProcess:
        address = speculative.address

        def __init__(self, values):
            self.values = values

        def start(self):
            started.append(self)

        def stop(self):
            started.remove(self)

    monkeypatch.setattr(llm_module, "Cluster", InProcess)
    return started


def test_a_batch_comes_back_in_order_and_repeats(clusters, plain):
    prompts = ["fox", "fox", [5, 6], [{"role": "user", "content": "dog"}]]
    options = {"temperature": 1, "max_tokens": 12}

    def ids(**flags):
        return [each.token_ids for each in LLM("m", **flags).generate(prompts, **options)]

    with LLM("m") as llm:
        answers = llm.generate(prompts, **options)
        assert [len(llm.generate(each, **options)) for each in [*prompts, []]] == [1, 1, 1, 1, 0]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.text == plain.generate(prompt, seed=answer.start.seed, **options).wait().text
    assert answers[0].text != answers[1].text
    assert [each.token_ids for each in answers] == ids(max_num_seqs=1) != ids(seed=1)
    assert not clusters
    with pytest.raises(DraftwireError, match="closed"):
        llm.generate("fox")


def test_a_bad_prompt_is_named_and_the_rest_are_cancelled(clusters, speculative):
    with pytest.raises(DraftwireError, match=r"prompt 1: .*9999"), LLM("m") as llm:
        llm.generate(["fox", [9999], *["dog"] * 500], max_tokens=400)
    assert not clusters
    eventually(lambda: not speculative.info().running_requests)


def test_a_parser_is_checked_before_the_model_is_looked_for():
    with pytest.raises(DraftwireError, match="--tool-call-parser has no 'hermse'"):
        LLM("no/such/model", tool_call_parser="hermse")


def test_keywords_are_flags_and_override_the_environment(clusters, monkeypatch):
    monkeypatch.setenv("DRAFTWIRE_DTYPE", "float32")
    speculation = {"model": "d", "num_speculative_tokens": 2}
    with LLM("m", dtype="half", enable_prefix_caching=False, speculative_config=speculation):
        values = clusters[0].values
    expected = {"dtype": "float16", "enable_prefix_caching": False, "draft": "d"}
    assert {name: values[name] for name in expected} == expected
    with pytest.raises(DraftwireError, match="host memory") as refusal:
        LLM("m", max_cpu_loras=4)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
