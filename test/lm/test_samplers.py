"""Samplers: a user's own, vLLM's protocol on a mock, and a real llama-server."""

import copy
import pickle
import tempfile
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest
import torch
import transformers as hf

import mock_vllm
import real_servers
import small_runs
import tiny
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import write_logs
from torchrl_actprm.lm import (
    Constraint,
    LanguageModel,
    LlamaCppSampler,
    Sample,
    Sampler,
    Sampling,
    Stop,
    VLLMSampler,
)
from torchrl_actprm.trainers import Run

needs_llama = pytest.mark.skipif(not real_servers.has_llama_server(), reason="needs llama-server")
SERVERS = ["vllm", pytest.param("llama.cpp", marks=needs_llama)]
PROMPTS = [(5, 6, 7), (5, 6, 7), (9, 300, 11, 12, 13)]
CLOSE = 0.03  # llama.cpp keeps keys and values in 16 bits.


class OwnSampler(Sampler):
    """All that a user has to write."""

    calls = 0

    def load(self, lm):
        self.model, self.version, self.decode = copy.deepcopy(lm.model), lm.version, lm.chat.decode

    def sample(self, requests):
        self.calls += 1
        return list(map(self.draw, requests))

    def draw(self, request):
        generator = torch.Generator().manual_seed(request.seed)
        tokens, log_probs, stopped, temperature = (), (), False, request.sampling.temperature
        while not stopped and len(tokens) < request.max_tokens:
            logits = self.model(torch.tensor([request.prompt + tokens])).logits[0, -1].detach()
            logits[list(request.sampling.banned)] = -torch.inf
            distribution = (logits / (temperature or 1e-6)).log_softmax(0)
            token = int(torch.multinomial(distribution.exp(), 1, generator=generator))
            tokens, log_probs = (*tokens, token), (*log_probs, float(distribution[token]))
            stopped = request.stop.is_met(tokens, self.decode)
        return Sample(tokens, log_probs, stopped, self.version)


@pytest.fixture
def serve():
    """Gives a model a sampler of some kind. Returns the mock, if it has one."""
    with ExitStack() as stack:

        def attach(lm, kind="vllm", model=None, tokenizer=None, **options):
            mock = None
            if kind == "vllm":
                parts = model or tiny.model("llama"), tokenizer or tiny.tokenizer()
                mock = stack.enter_context(mock_vllm.serving(*parts, **options))
            stack.callback(lm.use_sampler, None)
            lm.use_sampler(LlamaCppSampler() if mock is None else VLLMSampler(mock.url))
            return mock

        yield attach


def llama_servers():
    found = psutil.Process().children(recursive=True)
    return [process for process in found if process.name() == "llama-server"]


def assert_true_log_probs(model, samples, **sampling):
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        expected = tiny.oracle(model, prompt, sample.tokens, **sampling)
        assert sample.log_probs == pytest.approx(expected.tolist(), abs=CLOSE)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_draws_from_the_present_weights_under_our_rules(lm, serve, kind):
    serve(lm, kind)
    shaping = {"temperature": 0.6, "banned": tuple(range(0, 400, 3))}
    options = {"seeds": [0, 1, 2], "max_tokens": [30, 30, 9], "sampling": Sampling(**shaping)}
    for _ in range(2):
        whole = lm.generate(PROMPTS, stop=Stop(), **options)
        assert [(len(s.tokens), s.version) for s in whole] == [(n, lm.version) for n in (30, 30, 9)]
        assert whole[0].tokens != whole[1].tokens
        assert_true_log_probs(lm.model, whole, **shaping)
        text = lm.chat.decode(whole[1].tokens[4:6])
        cut = lm.generate(PROMPTS, stop=Stop(tokens=whole[0].tokens[3:4], texts=(text,)), **options)
        for short, long, most in zip(cut, whole, (4, 6), strict=False):
            assert short.stopped
            assert short.tokens == long.tokens[:most][: len(short.tokens)]
        tiny.nudge(lm, seed=2, size=0.2)

    frozen = lm.generate(PROMPTS, stop=Stop(), frozen=True, **options)
    assert_true_log_probs(tiny.model("llama"), frozen, **shaping)
    options["sampling"] = Sampling(temperature=0)
    greedy = lm.generate(PROMPTS, stop=Stop(), **options | {"max_tokens": 4})
    here = lm.generate(PROMPTS, stop=lambda _: False, **options | {"max_tokens": 4})
    assert [replace(sample, version=None) for sample in greedy] == here


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_follows_a_constraint_and_goes_past_its_own_end_tokens(lm, serve, kind):
    serve(lm, kind)
    end = lm.chat.end_tokens[0]
    rule = Constraint(first=((20, 21, 22), (20, 30), (40,)), later=((50, 51), (52,)), end=(60, 61))
    options = {"seeds": [0, 1, 2], "max_tokens": 9}
    samples = lm.generate(PROMPTS, stop=Stop(tokens=(61,)), constraints=[rule] * 3, **options)
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        logits = tiny.oracle_logits(lm.model, prompt, sample.tokens).detach()
        steps = zip(logits, rule.allowed(sample.tokens), sample.tokens, strict=False)
        expected = [float(row[list(ok)].log_softmax(0)[ok.index(t)]) for row, ok, t in steps]
        assert sample.log_probs == pytest.approx(expected, abs=CLOSE)
    only_ends = Sampling(banned=tuple(set(range(400)) - {0, 1, 2, end}))
    samples = lm.generate(PROMPTS, stop=Stop(), sampling=only_ends, **options)
    assert any(end in sample.tokens[:-1] for sample in samples)
    assert_true_log_probs(lm.model, samples, banned=only_ends.banned)


def test_what_a_sampler_cannot_do_is_done_by_the_model(lm):
    rule = Constraint(first=((20,), (40,)), later=((50,),), end=(60,))
    calls = [{"constraints": [rule] * 3}, {"frozen": True}]
    options = {"seeds": [0, 1, 2], "max_tokens": 3, "stop": Stop(tokens=(60,))}
    expected = [lm.generate(PROMPTS, **options, **call) for call in calls]
    lm.use_sampler(OwnSampler())
    for call, samples in zip(calls, expected, strict=True):
        with pytest.warns(ActPRMWarning, match="the model draws those itself"):
            found = lm.generate(PROMPTS, **options, **call)
        assert [s.tokens for s in found] == [s.tokens for s in samples]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processed": False}, "nats a token.*processed_logprobs"),
        ({"model": lambda: tiny.model("llama", initializer_range=0.3)}, "nats a token"),
        ({"tokenizer": lambda: tiny.tokenizer("gemma3")}, "another tokenizer"),
        ({"lora_updates": False}, "404.*VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ({"max_model_len": 512}, "give --max-tokens 512"),
        ({"max_model_len": None}, "no vLLM server"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_refused_at_the_start(lm, serve, options, message):
    with pytest.raises(ActPRMError, match=message):
        serve(
            lm, **{name: value() if callable(value) else value for name, value in options.items()}
        )
    assert lm.sampler is None


def test_a_sampler_that_ignores_new_weights_is_found_out(lm):
    class Stale(OwnSampler):
        def load(self, lm):
            first = getattr(self, "model", None)
            super().load(lm)
            self.model = first or self.model

    lm.use_sampler(Stale())
    with pytest.raises(ActPRMError, match="nats a token"):
        tiny.nudge(lm, size=0.3).generate(PROMPTS, seeds=[0, 1, 2], max_tokens=2, stop=Stop())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 7}, "version 7"),
        ({"log_probs": ()}, "for each"),
        ({"stopped": True}, "its stop"),
    ],
)
def test_a_malformed_sample_is_refused(lm, change, message):
    class Careless(OwnSampler):
        def draw(self, request):
            return replace(super().draw(request), **change)

    with pytest.raises(ActPRMError, match=message):
        lm.use_sampler(Careless())


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_that_lost_its_state_is_loaded_again_and_draws_the_same(lm, serve, kind):
    mock, options = serve(lm, kind), {"seeds": [0, 1, 2], "max_tokens": 5, "stop": Stop()}
    expected = lm.generate(PROMPTS, **options)
    if mock is None:
        (server,) = llama_servers()
        server.kill()
    else:
        mock.restart()
    with pytest.warns(ActPRMWarning, match="trying once more"):
        assert [s.tokens for s in lm.generate(PROMPTS, **options)] == [s.tokens for s in expected]
    worker = pickle.loads(pickle.dumps(lm))
    assert [s.tokens for s in worker.generate(PROMPTS, **options)] == [s.tokens for s in expected]
    worker.use_sampler(None)
    lm.use_sampler(None)
    assert (llama_servers() if mock is None else list(mock.models)[1:]) == []


@needs_llama
@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "mistral", "llama3"])
def test_llama_cpp_runs_each_family(serve, kind):
    sizes = tiny.model("qwen3").config.to_dict()
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 16, "rope_theta": 5e4}
    model = {
        "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**sizes | {"model_type": "qwen2"})),
        "qwen3": lambda: tiny.model("qwen3", head_dim=16),
        "mistral": lambda: tiny.model("mistral", sliding_window=None),
        "llama3": lambda: tiny.model("llama", rope_parameters=rope, tie_word_embeddings=True),
    }[kind]()
    for name, weight in model.named_parameters():
        if name.endswith(("bias", "norm.weight")):
            weight.data += 0.3 * torch.randn_like(weight)
    serve(lm := tiny.nudge(LanguageModel(model, tiny.tokenizer(), lora=2)), "llama.cpp")
    samples = lm.generate(PROMPTS, seeds=[0, 1, 2], max_tokens=20, stop=Stop())
    assert_true_log_probs(lm.model, samples)


@needs_llama
@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "gpt2"}, "not gpt2"), ({"lora": 0}, "LoRA rank"), ({"kind": "mistral"}, "windows")],
)
def test_llama_cpp_refuses_what_it_cannot_run(options, message):
    with pytest.raises(ActPRMError, match=message):
        tiny.language_model(**options).use_sampler(LlamaCppSampler())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "changes"), [("rl", {}), ("actprm", {"proposal": "state"})])
def test_a_sampler_of_one_class_drives_training(tmp_path, kind, changes):
    (lm := small_runs.model()).use_sampler(sampler := OwnSampler())
    lm._draw_here = None  # Any sample that the model drew itself would now fail.
    before = small_runs.weights(lm)
    run = small_runs.train(kind, tmp_path, lm=lm, updates=2, **changes)
    assert run.record["finished"]
    assert sampler.version == lm.version > 0
    assert not torch.equal(small_runs.weights(lm), before)


def test_vtrace_takes_the_samplers_log_probs_as_the_behaviour_policy(tmp_path):
    class Biased(OwnSampler):
        def draw(self, request):
            sample = super().draw(request)
            return replace(sample, log_probs=(sample.log_probs[0] - 0.1, *sample.log_probs[1:]))

    (lm := small_runs.model()).use_sampler(Biased())
    options = {"estimator": "vtrace", "think": False, "decoding": "free", "updates": 1}
    metrics = small_runs.train("rl", tmp_path, lm=lm, **options).metrics()
    assert metrics["train/rho_mean"][0][1] == pytest.approx(torch.e**0.1, abs=1e-3)


@pytest.mark.slow
def test_a_run_whose_server_dies_resumes_to_the_same_weights(serve, tmp_path):
    def train(name, mock=None, **options):
        lm = small_runs.model()
        lm.use_sampler(VLLMSampler(mock.url))
        try:
            return small_runs.train("rl", tmp_path / name, lm=lm, updates=3, **options)
        finally:
            mock.is_down = False
            lm.use_sampler(None)

    with mock_vllm.serving(tiny.model("llama"), tiny.tokenizer()) as mock:
        whole = train("whole", mock)
        assert len(set(mock.names_ever)) == len(mock.names_ever) == 4
        with (
            small_runs.after_update(1, lambda: setattr(mock, "is_down", True)),
            pytest.warns(ActPRMWarning, match="trying once more"),
            pytest.raises(ActPRMError, match=r"(?s)the sampler at .* failed.*update 1 is whole"),
        ):
            train("parts", mock)
        small_runs.assert_same_runs(train("parts", mock, resume=True), whole)


@needs_llama
@pytest.mark.slow
def test_workers_start_their_own_servers_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (lm := small_runs.model()).use_sampler(LlamaCppSampler())
    run = small_runs.train("rl", tmp_path / "run", lm=lm, updates=2, workers=1, estimator="vtrace")
    lm.use_sampler(None)
    assert all(1e-7 < abs(rho - 1) < 0.05 for _, rho in run.metrics()["train/rho_mean"])
    assert not psutil.wait_procs(llama_servers(), timeout=10)[1]
    assert not list(tmp_path.glob("actprm-sampler-*"))


@needs_llama
@pytest.mark.slow
def test_the_commands_take_a_sampler(actprm, model_folder, monkeypatch):
    monkeypatch.setattr(LanguageModel, "_draw_here", None)
    write_logs(small_runs.LOGS, "logs.jsonl")
    common = "--sampler llama.cpp --thought-tokens 3 --action-tokens 3 --max-turns 1"
    sizes = "--updates 1 --turns-per-update 2 --num-envs 2 --eval-episodes 2 --estimator vtrace"
    actprm(f"rl lookup --model {model_folder} --out run --decoding free {sizes} {common}")
    assert Run("run").metrics()["train/rho_mean"][0][1] == pytest.approx(1, abs=0.05)
    assert "won 0 of 2" in actprm(f"eval lookup --from run --episodes 2 {common}")
    assert "Wrote 6" in actprm(f"relabel logs.jsonl --from run --out thoughts.jsonl {common}")
    assert "must be local, llama.cpp" in actprm("eval lookup --from run --sampler vllm", status=2)
