"""The other contenders. They get our prompts as token ids, and so pay for no rendering.

Each samples for real, and as many tokens as we did. ``usual`` then goes on with our thoughts in
place of its own, so that its rewards and gradient can be compared with ours.
"""

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from speed import common
from speed.common import Result, timed
from speed.workloads import THOUGHT_TOKENS


def _exactly(count: int) -> dict[str, Any]:
    return {"do_sample": True, "top_k": None, "min_new_tokens": count, "max_new_tokens": count}


def _log_probs(model: Any, rows: Sequence[Sequence[int]], last: int, **options: int) -> Tensor:
    """Of each row's last tokens. Unless an option says otherwise, every position gets logits."""
    ids = torch.tensor(rows, device=model.device)
    logits = model(ids, use_cache=False, **options).logits[:, -last - 1 : -1]
    return logits.float().log_softmax(-1).gather(-1, ids[:, -last:, None])[..., 0]


def usual(options: Namespace, ours: Result) -> Result:
    """``generate`` on G copies, full-logit passes, and each sample trained as its own sequence."""
    model, tokenizer = common.stock_model(options)
    result, log_rewards, samples = {"loaded_gb": common.peak_gb(options)}, [], []
    optimizer = torch.optim.Adam(common.trainable(model), lr=1e-4)
    with timed(result, "sampling"), torch.no_grad():
        for step in ours["steps"]:
            asked = step["proposal"] + step["opening"]
            ids = torch.tensor([asked] * options.thoughts, device=model.device)
            model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                pad_token_id=tokenizer.eos_token_id,
                **_exactly(THOUGHT_TOKENS),
            )
            rest = step["closing"] + step["action"]
            replies = [step["opening"] + thought + rest for thought in step["thoughts"]]
            rows = [step["prompt"] + reply for reply in replies]
            log_rewards.append(_log_probs(model, rows, len(step["action"])).mean(-1))
            _log_probs(model, rows, len(replies[0]))  # The old log-probs.
            if options.proposal == "hindsight":
                _log_probs(model, [asked + each for each in step["thoughts"]], THOUGHT_TOKENS)
            weights = log_rewards[-1].softmax(-1) / len(ours["steps"])
            samples += [(row, len(replies[0]), w) for row, w in zip(rows, weights, strict=True)]
    with timed(result, "training"):
        for row, last, weight in samples:
            (-weight * _log_probs(model, [row], last).sum()).backward()
        optimizer.step()
    result |= {"peak_gb": common.peak_gb(options), "gradient": common.flat_gradient(model)}
    return result | {"log_rewards": torch.stack(log_rewards).cpu()}


def trl(options: Namespace, ours: Result) -> Result:
    """``GRPOTrainer``, a step a turn, without a KL, recomputation or padding."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer = common.stock_model(options)
    result, steps = {"loaded_gb": common.peak_gb(options)}, ours["steps"]

    @torch.no_grad()
    def likelihood(completion_ids: list[list[int]], turn: list[int], **_: Any) -> list[float]:
        step = steps[turn[0]]
        before, after = step["prompt"] + step["opening"], step["closing"] + step["action"]
        rows, last = [(*before, *ids, *after) for ids in completion_ids], len(step["action"])
        with timed(result, "scoring"):
            return _log_probs(model, rows, last, logits_to_keep=last + 1).mean(-1).exp().tolist()

    prompts = [tokenizer.decode(step["proposal"] + step["opening"]) for step in steps]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            num_generations=options.thoughts,
            per_device_train_batch_size=options.trl_batch,
            gradient_accumulation_steps=options.thoughts // options.trl_batch,
            max_completion_length=THOUGHT_TOKENS,
            generation_kwargs={"min_new_tokens": THOUGHT_TOKENS},
            max_steps=len(steps),
            shuffle_dataset=False,
            beta=0.0,
            gradient_checkpointing=False,
            bf16=options.precision == "bf16",
            use_cpu=options.device == "cpu",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        data = Dataset.from_dict({"prompt": prompts, "turn": list(range(len(steps)))})
        trainer = GRPOTrainer(
            model, likelihood, args=config, train_dataset=data, processing_class=tokenizer
        )
        generate = model.generate

        def timed_generate(*args: Any, **kwargs: Any) -> Any:
            with timed(result, "sampling"):
                return generate(*args, **kwargs)

        model.generate = timed_generate
        with timed(result, "training"):
            trainer.train()
    result["sampling"] += result.pop("scoring")
    result["training"] -= result["sampling"]
    return result | {"peak_gb": common.peak_gb(options)}


def wrapper(options: Namespace, ours: Result) -> Result:
    """TorchRL's ``TransformersWrapper``: one ``generate`` a turn, for thought and action."""
    from torchrl.modules.llm import TransformersWrapper

    model, tokenizer = common.stock_model(options)
    result = {"loaded_gb": common.peak_gb(options)}
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # It must not be the end token.
    for step in ours["steps"]:
        policy = TransformersWrapper(
            model,
            tokenizer=tokenizer,
            input_mode="text",
            return_log_probs=True,
            device=model.device,
            generate_kwargs=_exactly(step["new_tokens"]),
        )
        batch = TensorDict(batch_size=[len(step["prompts"])])
        batch["text", "prompt"] = [tokenizer.decode(prompt) for prompt in step["prompts"]]
        with timed(result, "acting"), torch.no_grad():
            policy(batch)
    return result | {"peak_gb": common.peak_gb(options)}
