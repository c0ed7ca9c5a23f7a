"""What a GPU would run, on the CPU: static steps, their replay, buckets and memory budgets."""

import gc
import platform
import subprocess
import sys
from weakref import WeakSet

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import PreTrainedModel

import small_runs
import tiny
from oracles import check_packed, check_swept, forests
from torchrl_actprm import ActPRMWarning
from torchrl_actprm.collectors import workers
from torchrl_actprm.data import write_logs
from torchrl_actprm.evaluation.validation import live_rows
from torchrl_actprm.lm import LanguageModel, Span, memory
from torchrl_actprm.lm.engine import attention, cache, cpu, shared, static, tree_engine
from torchrl_actprm.trainers import Run


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it repeats operations on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value"
        self.calls.append((func, args, kwargs or {}, output := func(*args, **kwargs or {})))
        return output

    def replay(self):
        self.fresh = {}
        for func, args, kwargs, output in self.calls:
            args, kwargs = tree_map(lambda x: self.fresh.get(id(x), x), (args, kwargs))
            self.fresh |= zip(
                map(id, tree_leaves(output)), tree_leaves(func(*args, **kwargs)), strict=True
            )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "gemma3", "gemma2"])
def test_replayed_static_steps_sample_as_dynamic_ones_do(kind, monkeypatch):
    lm, graphs = tiny.language_model(kind), []
    prompts = [(1, 2, 3, 4, 5, 6)] * 3 + [(7, 8)]
    options = {
        "seeds": [0, 0, 1, 2],
        "max_tokens": 30,
        "stop": lambda t: len(t) > 9 and t[-1] % 5 == 0,
    }
    wanted = lm.generate(prompts, **options)

    def capture(step, device):
        with Recording() as recording:
            step()
        graphs.append(recording)
        return recording.replay

    monkeypatch.setattr(static, "capture", capture)
    monkeypatch.setattr(tree_engine, "STATIC_DEVICES", ("cpu",))
    monkeypatch.setattr(cache, "_STEPS_A_SHAPE", 4)
    monkeypatch.setitem(attention._KEY_BUCKET, "cpu", 8)
    lm._engine = tree_engine.TreeEngine(lm._engine.model, cuda_graphs=True, own_decoder=True)
    found = lm.generate(prompts, **options)
    assert len({len(sample.tokens) for sample in found}) > 1
    assert 1 < len(graphs) < max(len(sample.tokens) for sample in found) / 3
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)
    span = Span(prompts[0], (*found[0].tokens, 1, 2))  # It goes on from what the steps stored.
    torch.testing.assert_close(
        lm.score([span])[0], tiny.oracle(lm.model, span.prompt, span.tokens), atol=1e-4, rtol=1e-4
    )


@pytest.mark.slow
@settings(max_examples=6)
@given(forests(), st.integers(1, 24), st.integers(1, 30))
def test_padded_keys_and_a_split_update_give_the_same_gradient(spans, budget, room):
    lm = tiny.language_model("gemma3", tree_tokens=budget)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory.MemoryBudget, "shared_tokens", room)
        patch.setitem(attention._KEY_BUCKET, "cpu", 16)
        lm.score(spans)
        check_swept(lm, [spans[start : start + 2] for start in range(0, len(spans), 2)])
        check_packed(lm, spans)


@pytest.mark.slow
def test_little_memory_splits_updates_and_caches_and_changes_no_result(monkeypatch):
    roomy = tiny.language_model()
    room = 200 * roomy.memory.costs.cached + 4 * roomy.memory.trained + roomy.memory.weights
    monkeypatch.setattr(memory, "capacity", lambda *_: room)
    monkeypatch.setattr(memory.MemoryBudget, "_in_process", WeakSet())
    lm, held = tiny.language_model(tree_tokens=16), []
    prompts = [(first, *range(35)) for first in range(6)]
    options = {"seeds": range(6), "max_tokens": 3, "stop": lambda _: False}
    with pytest.warns(ActPRMWarning, match="do not fit in memory"):
        found = lm.generate(prompts, **options)
    assert [s.tokens for s in found] == [s.tokens for s in roomy.generate(prompts, **options)]
    assert lm._engine._caches["state"]._store.shape[0] == live_rows(lm) == 2 < live_rows(roomy)
    room = shared.SharedKV.make_room_for_gradients
    monkeypatch.setattr(
        shared.SharedKV,
        "make_room_for_gradients",
        lambda s: held.append(len(s.nodes)) or room(s),
    )
    check_swept(lm, [[Span(prompt, (1, 2))] for prompt in prompts])
    assert 0 < max(held) <= 37


@pytest.mark.slow
def test_every_stage_runs_and_resumes_on_a_device_that_refuses_the_cpus_tensors(tmp_path):
    command = [sys.executable, tiny.ROOT / "test/on_pretend_device.py", tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.stdout.endswith("All agreed.\n"), ran.stderr


@pytest.fixture
def machine(monkeypatch):
    """Sets the size of a machine on which no model is loaded yet."""
    sizes, real = {"SC_PAGE_SIZE": 1}, memory.os.sysconf
    monkeypatch.setattr(memory.MemoryBudget, "_in_process", WeakSet(), raising=False)
    monkeypatch.setattr(memory.os, "sysconf", lambda name: sizes.get(name) or real(name))
    return lambda size: sizes.update(SC_PHYS_PAGES=size)


def cache_tokens(lm, room):
    return int(0.42 * room / lm.memory.costs.cached)


@pytest.mark.parametrize("spare", [100_000, 0, -4])
def test_the_budget_leaves_room_for_weights_gradients_and_adam(machine, spare):
    machine(4 * 4 * (model := tiny.model("llama")).num_parameters() + spare)
    lm = LanguageModel(model, tiny.tokenizer(), lora=0, tree_tokens=8)
    assert lm.memory.cache_tokens == cache_tokens(lm, max(0, spare))
    check_swept(lm, [[Span((first, *range(12)), (1, 2))] for first in range(3)])


@pytest.mark.slow
def test_a_teacher_and_its_student_leave_room_for_each_other(machine):
    machine(10**6)
    size = 4 * tiny.model("llama").num_parameters()
    student = LanguageModel(tiny.model("llama"), tiny.tokenizer(), lora=0)
    teacher = LanguageModel(tiny.model("llama"), tiny.tokenizer(), frozen=True)
    shared = cache_tokens(student, 10**6 - 5 * size)
    assert student.memory.cache_tokens == teacher.memory.cache_tokens == shared
    del teacher
    gc.collect()
    assert student.memory.cache_tokens == cache_tokens(student, 10**6 - 4 * size)


def test_workers_divide_the_memory_with_the_learner(machine):
    machine(10**7)
    lm = LanguageModel(tiny.model("llama"), tiny.tokenizer(), lora=0)
    size = 4 * lm.model.num_parameters()
    with workers.worker_factories(None, lm, 2, lockstep=True) as factories:
        copy = factories["policy_factory"]()
    assert lm.memory.cache_tokens == cache_tokens(lm, (10**7 - 6 * size) / 3)
    assert copy.memory.cache_tokens <= lm.memory.cache_tokens


def test_loading_asks_for_no_hub_kernels_and_no_other_device(model_folder, tmp_path, monkeypatch):
    LanguageModel.from_pretrained(model_folder, lora=2).save(tmp_path)
    kernels = []
    monkeypatch.setattr(
        PreTrainedModel, "set_use_kernels", lambda _, use, *__, **___: kernels.append(use)
    )
    monkeypatch.setattr("peft.utils.save_and_load.infer_device", lambda: "cuda")
    LanguageModel.from_pretrained(tmp_path, device="cpu")
    assert kernels == [False]


def test_running_out_of_memory_for_shared_states_names_the_flags_that_shrink_them(monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(shared.SharedKV, "make_room_for_gradients", fail)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        tiny.language_model(tree_tokens=2).backward([[Span((1, 2, 3), (4, 5))]], print)
    assert caught.value.__notes__ == ["Memory ran out: lower --max-tokens or --steps-per-update."]


@pytest.mark.parametrize(
    ("features", "fast"),
    [
        ("avx512_bf16", False),
        ("avx512_bf16 amx_bf16", True),
        ("avx512_bf16 sse4a", True),
        ("sse4a", False),
    ],
    ids=["Intel", "Intel with AMX", "Zen 4", "Zen 3"],
)
def test_bf16_is_fast_only_with_amx_or_on_a_recent_amd(features, fast, monkeypatch):
    assert (
        set(features.split()) <= torch.cpu.get_capabilities().keys()
        or platform.machine() != "x86_64"
    )
    monkeypatch.setattr(cpu, "_has", set(features.split()).__contains__)
    assert cpu.is_fast_in_bf16() == fast


@pytest.mark.slow
def test_auto_is_bf16_on_a_cpu_that_has_it_but_a_resumed_run_keeps_its_own(
    actprm, model_folder, monkeypatch
):
    write_logs(small_runs.LOGS, "logs.jsonl")
    line = f"sft logs.jsonl --model {model_folder} --steps-per-update 2 --eval-steps 2 --updates"
    actprm(f"{line} 1 --out old")
    assert "GiB beside" in actprm.err
    monkeypatch.setattr(cpu, "_has", {"amx_bf16"}.__contains__)
    actprm(f"{line} 1 --out new")
    actprm(f"{line} 2 --out old --resume")
    dtypes = [Run(name).record["model"]["dtype"] for name in ("old", "new")]
    assert dtypes == ["torch.float32", "torch.bfloat16"]
    assert "need a GPU" in actprm(f"{line} 1 --out graphs --device cpu --cuda-graphs", 2)
