"""Checks that logs and settings fit the model, made before any work starts."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Episode, WorkedExample, read_examples
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.lm import Chat, LanguageModel
from torchrl_actprm.lm.chat.fitting import FitCheck
from torchrl_actprm.lm.memory import GIB
from torchrl_actprm.settings.common import StageSettings, TrainingSettings
from torchrl_actprm.settings.recipe import Recipe

_NAMED = 10
_TAGS = ("<think>", "<tool_call>")


def fit_check(chat: Chat, stages: Sequence[StageSettings] = ()) -> FitCheck:
    """For the longest prompts that these stages make, or else for state prompts alone."""
    shown, scored_after, thoughts = None, tuple[WorkedExample, ...](), False
    for stage in stages:
        options = stage.options()
        if options.get("proposal") == "hindsight" or options.get("view", "state") != "state":
            shown = read_examples(options["examples"])
        if options.get("reward") == "joint":
            scored_after = read_examples(options["examples"])
        thoughts |= stage.kind == "sft" and options["think"] is not False
    return FitCheck(chat, examples=shown, scored_after=scored_after, thoughts=thoughts)


def skipping_unfit_steps(
    fit: FitCheck, episodes: Callable[[], Iterable[Episode]], *, calls_only: bool
) -> Callable[[], Iterator[Episode]]:
    """Wrap the episode reader so that steps too long for the context are not trained on."""
    unfit = {
        (number, step.index): step.problem
        for number, episode in enumerate(episodes(), 1)
        for step in fit.unfit(episode, steps_of(episode, calls_only=calls_only), number)
    }
    if unfit:
        message = f"skipped {len(unfit)} steps that cannot fit: {_listed(list(unfit.values()))}"
        warnings.warn(message, ActPRMWarning, stacklevel=2)

    def read() -> Iterator[Episode]:
        for number, episode in enumerate(episodes(), 1):
            indexed = enumerate(episode.messages)
            kept = (replace(m, trained=False) if (number, i) in unfit else m for i, m in indexed)
            yield replace(episode, messages=tuple(kept))

    return read


def _listed(problems: list[str]) -> str:
    others = "; ".join(problem.partition(": the prompt")[0] for problem in problems[1:_NAMED])
    more = f"; and {len(problems) - _NAMED} more" if len(problems) > _NAMED else ""
    return problems[0] + (f". Likewise {others}{more}" if others else "")


def check_actions(
    lm: LanguageModel,
    episodes: Iterable[Episode],
    *,
    calls_only: bool,
    fit: FitCheck | None = None,
) -> None:
    """Each step must fit the context, and no action should be markup."""
    fit = fit_check(lm.chat) if fit is None else fit
    tagged, unread, problems = 0, 0, list[str]()
    for number, episode in enumerate(episodes, 1):
        steps = steps_of(episode, calls_only=calls_only)
        texts = (episode.messages[index].action().content or "" for index in steps)
        tagged += sum(any(tag in text for tag in _TAGS) for text in texts)
        unread += sum(not lm.chat.reads_back(episode.messages[index]) for index in steps)
        problems += (step.problem for step in fit.unfit(episode, steps, number))
    if problems:
        raise ActPRMError(f"{_listed(problems)}. With --skip-bad, such steps are only context")
    if unread:
        message = (
            f"{unread} actions have arguments that the model's chat template writes in a form that "
            "cannot be read back, such as a null; an agent that repeats one makes no call"
        )
        warnings.warn(message, ActPRMWarning, stacklevel=3)
    if tagged:
        message = (
            f"{tagged} actions hold {' or '.join(_TAGS)} as text, and are learned as plain "
            "replies; move thoughts to 'reasoning_content' and calls to 'tool_calls'"
        )
        warnings.warn(message, ActPRMWarning, stacklevel=3)


def check_context(lm: LanguageModel, recipe: Recipe) -> None:
    """The context must be the recipe's, and keep thoughts that are credited for later actions."""
    context = lm.chat.context
    if replace(context, **recipe.context) != context:
        raise ActPRMError(
            f"the recipe is for a model with {recipe.context}; load it with "
            "context=Context(**recipe.context)"
        )
    remembers = context.keep_thoughts and context.history != 0
    options = (stage.options() for stage in recipe.stages if stage.kind == "actprm")
    if any(each.get("gamma", 0) > 0 for each in options) and not remembers:
        raise ActPRMError(
            "with gamma above 0 a thought is credited for later actions, so it must stay in the "
            "context: keep thoughts and some history, or set gamma to 0"
        )


def describe_memory(
    lm: LanguageModel, settings: TrainingSettings, episodes: Sequence[Episode]
) -> str:
    """An estimate of a run's peak memory, with a warning if that is more than there is."""
    budget, context = lm.memory, lm.chat.context
    length, room = lm.chat.max_tokens, context.thought_tokens + context.action_tokens
    if episodes:
        longest = max(episodes, key=lambda e: sum(len(m.content or "") for m in e.messages))
        before = longest.messages[: longest.step_indices[-1]]
        state = lm.chat.visible(Conversation(before, tools=longest.tools))
        length = min(length, lm.chat.length(state) + room)
    options = settings.options()
    contexts = rows = options["num_envs"] * getattr(settings, "rollouts", 1)
    if context.history is not None:  # Steps then share little more than their task.
        contexts = options.get("steps_per_update") or options["minibatch_size"]
    caches = (settings.kind != "sft") + options.get("frozen_hindsight", False)
    needed = budget.peak(
        length, rows=rows, contexts=contexts, caches=caches, tree_tokens=lm.tree_tokens
    )
    needed += 3 * sum(p.nbytes for p in lm.trainable_parameters())  # Gradients, and Adam's moments.
    weights = sum(parameter.nbytes for parameter in lm.parameters())
    text = (
        f"At contexts of {length:,} tokens, this takes about {needed / GIB:.1f} GiB beside "
        f"{weights / GIB:.1f} GiB of weights"
    )
    if episodes and budget.free is not None and needed > budget.free:
        message = f"the run may not fit in the {budget.free / GIB:.1f} GiB that are free"
        warnings.warn(
            f"{message}; lower --max-tokens, or use --quantize", ActPRMWarning, stacklevel=2
        )
    on_gpu = budget.free is not None and lm.model.device.type == "cuda"
    return text + (f", and {(budget.free or 0) / GIB:.1f} GiB are free." if on_gpu else ".")


def check_template(lm: LanguageModel, *, think: bool, tools: bool) -> None:
    """Warn where the chat template will cost time now, or show a served model another context."""
    chat, messages = lm.chat, []
    if chat.context.history == 0:
        return
    if think and chat.context.keep_thoughts and not chat.forms["keeps_thoughts"]:
        messages.append(
            "the model's chat template drops past thoughts, but this run keeps them; to serve the "
            "model with that template, and not the one that export writes, pass --no-keep-thoughts"
        )
    if not chat.preserves_prefixes(think=think, tools=tools):
        messages.append(
            "under the model's chat template, a prompt does not begin with the last prompt and its "
            "reply, so turns share less of their work, and the run takes longer"
        )
    for message in messages:
        warnings.warn(message, ActPRMWarning, stacklevel=3)
