"""This library, through its public parts. It also records the tokens that the others replay."""

from argparse import Namespace
from dataclasses import replace

import torch
from tensordict.nn import TensorDictSequential

from speed import common, limit, workloads
from speed.common import Result, timed
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Context
from torchrl_actprm.envs import LogReplayEnv, get_objects, make_env
from torchrl_actprm.lm import LanguageModel, Span
from torchrl_actprm.modules import ActionScorer, Agent, ThoughtSampler
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights

_AGENT_LEVEL = "PutNextLocal"  # An untrained agent does not finish it early.


def _load(options: Namespace) -> tuple[LanguageModel, Result]:
    lm = LanguageModel.from_pretrained(
        options.model,
        lora=common.lora(),
        context=Context(thought_tokens=workloads.THOUGHT_TOKENS, action_tokens=16),
        device=options.device,
        precision=options.precision,
        tree_tokens=options.tree_tokens,
        cuda_graphs=options.cuda_graphs,
    )
    common.fill_adapter(lm)
    # Every thought runs to the limit, as nothing that would end it can be drawn.
    chat, usual = lm.chat, lm.chat.thought_sampling(1.0)
    ends = [token for token in range(len(chat.tokenizer)) if chat.ends_thought([token])]
    endless = replace(usual, banned=(*usual.banned, *ends))
    chat.thought_sampling = lambda temperature: endless
    with timed(result := {}, "warming_up"):
        if not options.eager:
            lm.compile()
        lm.score(spans := [Span(tuple(range(41)), (0,))])
        lm(spans)[0].log_probs.sum().backward()
    lm.zero_grad()
    return lm, result | {"loaded_gb": common.peak_gb(options)}


def iteration(options: Namespace, _: None) -> Result:
    lm, result = _load(options)
    real = options.workload == "real"
    episode = workloads.real_episode(options) if real else workloads.made_up_episode(options)
    sampler = ThoughtSampler(lm, num_thoughts=options.thoughts, proposal=options.proposal)
    policy = TensorDictSequential(sampler, ActionScorer(lm))
    optimizer = torch.optim.Adam(lm.trainable_parameters(), lr=1e-4)
    turns = len(episode.step_indices)
    lm.generate = timed(result, "drawing")(lm.generate)  # The part of sampling that does not score.
    with timed(result, "sampling"):
        batch = next(iter(make_collector(LogReplayEnv([episode]), policy, frames_per_batch=turns)))
    with timed(result, "training"):
        ActPRMLoss(lm).backward(BanditWeights()(batch))
        optimizer.step()
    result |= {"peak_gb": common.peak_gb(options), "gradient": common.flat_gradient(lm)}
    result["log_rewards"] = batch["candidate_log_reward"][0]

    chat, result["steps"] = lm.chat, []
    columns = (get_objects(batch, key) for key in ("observation", "logged_action", "candidates"))
    for state, logged, group in zip(*columns, strict=True):
        action = chat.action_tokens(logged)
        prompt = proposal = chat.prompt(state, action_length=len(action))
        if options.proposal == "hindsight":
            proposal = chat.hindsight_prompt(state, logged, sampler.examples)
        result["steps"].append(
            {
                "prompt": prompt,
                "proposal": proposal,
                "opening": chat.opening,
                "thoughts": [thought.sampled for thought in group.thoughts],
                "closing": group.thoughts[0].closing,
                "action": action,
            }
        )
    trained = [
        (step["prompt"] + reply[:-1], len(reply))
        for step in result["steps"]
        for thought in step["thoughts"]
        for reply in [step["opening"] + thought + step["closing"] + step["action"]]
    ]
    result["training_flops"] = limit.flops(lm.model, trained, train=True)
    prompt = max((step["prompt"] for step in result["steps"]), key=len)
    result["prefill_flops"] = limit.flops(lm.model, [(prompt, 1)], train=False)
    result["longest_prompt"], result["turns"] = len(prompt), turns
    lm.score([Span((0,), (0,))])  # The new weights are packed once an update, not once a prompt.
    with timed(result, "prefill"):
        lm.score([Span(prompt, (0,))])
    return result


def agent(options: Namespace, _: None) -> Result:
    lm, result = _load(options)
    env = make_env(f"babyai:{_AGENT_LEVEL}", num_envs=options.envs, max_turns=options.turns)
    with timed(result, "acting"):
        collector = make_collector(env, Agent(lm), frames_per_batch=options.envs * options.turns)
        batch = next(iter(collector))
    result["peak_gb"] = common.peak_gb(options)
    result["steps"] = [
        {
            "prompts": [
                lm.chat.prompt(s) + lm.chat.opening for s in get_objects(turn, "observation")
            ],
            "new_tokens": min(
                len(reply.thought.sampled + reply.thought.closing + reply.action_tokens)
                for reply in get_objects(turn, "action")
            ),
        }
        for turn in batch.unbind(1)
    ]
    return result
